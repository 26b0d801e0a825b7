//! Slurm's lists of hosts, such as `rack[1-2]-node[007,010-015],login`.

/// A list is believed only up to this.
const MOST_HOSTS: usize = 1 << 16;

/// The hosts in their order, or `None` if the list is empty or malformed.
pub(super) fn expand(list: &str) -> Option<Vec<String>> {
    let mut is_in_brackets = false;
    let patterns = list.split(|letter| {
        is_in_brackets = letter == '[' || (is_in_brackets && letter != ']');
        letter == ',' && !is_in_brackets
    });
    let mut hosts = Vec::new();
    for pattern in patterns {
        hosts.extend(hosts_of(pattern)?.into_iter().take(MOST_HOSTS - hosts.len()));
    }
    hosts.iter().all(|host| !host.is_empty()).then_some(hosts)
}

fn hosts_of(pattern: &str) -> Option<Vec<String>> {
    let Some((before, rest)) = pattern.split_once('[') else { return Some(vec![pattern.into()]) };
    let (ranges, after) = rest.split_once(']')?;
    let endings = hosts_of(after)?;
    let mut hosts = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let width = first.len();
        let numbers = first.parse::<u64>().ok()?..=last.parse().ok()?;
        let named = numbers.flat_map(|number| {
            endings.iter().map(move |ending| format!("{before}{number:0width$}{ending}"))
        });
        hosts.extend(named.take(MOST_HOSTS - hosts.len()));
    }
    Some(hosts).filter(|hosts| !hosts.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_list_gives_its_hosts() {
        let lists = [
            ("ash", "ash"),
            ("ash,elm[1-2]", "ash elm1 elm2"),
            ("node[001,009-010],b3", "node001 node009 node010 b3"),
            ("r[1-2]-n[3,5].ib", "r1-n3.ib r1-n5.ib r2-n3.ib r2-n5.ib"),
        ];
        for (list, hosts) in lists {
            assert_eq!(expand(list).unwrap().join(" "), hosts);
        }
        assert_eq!(["", "node[1-", "node[2-1]"].map(expand), [None, None, None]);
        assert_eq!(expand("n[0-99999999999],m").unwrap().len(), MOST_HOSTS);
    }
}
