//! Each built-in template, forced, so that none hides behind a cheaper one.

use rankwise::Collective::{AllReduce, Broadcast, Reduce};
use rankwise::{DataType, Op, Topology, Transport};
use rankwise_tests::{Case, Job, Style};

use crate::collectives::barrier_holds;

/// `job` once for each template.
pub(crate) fn under_each_template(job: &Job) -> Vec<Job> {
    let templates = rankwise_templates::built_in();
    templates.iter().map(|template| job.clone().forcing(template.name())).collect()
}

fn check_each_template(job: Job) {
    let (size, tile) = (job.size(), job.tile(4));
    let mut cases = [0, 1, size - 1, 1031].map(|count| Case::every_form(size, count)).concat();
    // Partial results that are wider than the elements, and factors that only their ranks know.
    for (data_type, op) in [(DataType::I8, Op::Avg), (DataType::F16, Op::ScaledSum(0.25))] {
        let reducing = Case::every_form(size, 211).into_iter().filter(|it| it.collective.reduces());
        cases.extend(reducing.map(|case| case.of(data_type, op)));
    }
    let vectors = [AllReduce, Reduce, Broadcast].map(|it| Case::new(it, size * tile + 1));
    let tiled = Case::every_collective(size, tile + 1).into_iter().chain(vectors);
    cases.extend(tiled.map(|case| case.styled(Style::all())));

    for job in under_each_template(&job) {
        job.check(&cases);
        barrier_holds(&job);
    }
}

macro_rules! each_template {
    ($($name:ident: $job:expr;)*) => {$(
        #[test]
        fn $name() {
            check_each_template($job);
        }
    )*};
}

each_template! {
    on_one_rank: Job::on(1);
    on_two_ranks: Job::on(2);
    on_three_ranks: Job::on(3);
    on_four_ranks: Job::on(4);
    on_seven_ranks: Job::on(7);
    on_two_ranks_over_tcp: Job::on(2).over(Transport::Tcp);
    on_five_ranks_over_tcp: Job::on(5).over(Transport::Tcp);
    on_uneven_hosts: Job::on("2,3");
    on_even_pods: Job::on("2x2/2x2");
    on_uneven_pods: Job::on("2,1/3");
    on_interleaved_hosts: Job::new(Topology::from_places("ababab".chars()));
    on_interleaved_pods: Job::new(Topology::from_places("abcabb".chars()).with_pods(|it| it % 2));
}

#[test]
fn on_sixteen_ranks() {
    let cases = [15, 1031].map(|count| Case::every_form(16, count)).concat();
    under_each_template(&Job::on(16)).iter().for_each(|job| job.check(&cases));
}
