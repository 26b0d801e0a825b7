//! Finds the `RANKWISE_*` variables that nothing reads.

use std::sync::Once;

use super::environment::OUTER_LAUNCHERS;
use super::{PREFIX, Setting};
use crate::{Error, Result};

/// Variables that are read, and are no fields of `Config`.
const OTHERS: [&str; 4] = ["NVRTC", "KERNEL_CACHE", "REPLACE", OUTER_LAUNCHERS];
/// How the names start that the project's tests and automation use.
const DEVELOPERS: [&str; 2] = ["TESTS_", "XTASK_"];

/// A near miss of a name that is itself unset is an error, since the job would run without the
/// setting. Other unknown names may be the user's own, and give these warnings.
pub(super) fn check(variables: &[(String, String)]) -> Result<Vec<String>> {
    let known = || Setting::ALL.iter().map(|setting| setting.name).chain(OTHERS);
    let set = || variables.iter().filter(|(_, value)| !value.is_empty());
    let mut warnings = Vec::new();
    for (variable, value) in set() {
        let capitals = variable.to_ascii_uppercase();
        let Some(name) = capitals.strip_prefix(PREFIX) else { continue };
        let is_read = known().any(|it| it == name) && *variable == capitals;
        if is_read || DEVELOPERS.iter().any(|it| name.starts_with(it)) || is_service(name, value) {
            continue;
        }
        let distances = known().map(|it| (strsim::osa_distance(name, it), it));
        let (distance, nearest) = distances.min().expect("there are settings");
        let is_near = distance <= if nearest.len() < 8 { 1 } else { 2 };
        if is_near && !set().any(|(other, _)| other.strip_prefix(PREFIX) == Some(nearest)) {
            let problem = format!("it is not set, but {variable} is, which is no setting");
            return Err(Error::setting(
                nearest,
                format!("{problem}; correct the name, or unset it"),
            ));
        }
        warnings.push(format!(
            "{variable} is no setting, and is ignored; the nearest name is {PREFIX}{nearest}"
        ));
    }
    Ok(warnings)
}

/// Whether Kubernetes or Docker has set it, for a service whose name starts with ours.
fn is_service(name: &str, value: &str) -> bool {
    let has_port_number = name.split("PORT_").skip(1).any(|it| it.starts_with(char::is_numeric));
    let is_link = name.ends_with("PORT") && value.contains("://");
    name.contains("SERVICE_HOST") || name.contains("SERVICE_PORT") || has_port_number || is_link
}

pub(super) fn warn_once(warnings: &[String]) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| warnings.iter().for_each(|warning| rankwise_cluster::warn(warning)));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checked(variables: &str) -> Result<Vec<String>> {
        let pairs = variables.split(' ').map(|pair| pair.split_once('=').unwrap_or((pair, "1")));
        check(&Vec::from_iter(pairs.map(|(name, value)| (format!("{PREFIX}{name}"), value.into()))))
    }

    #[test]
    fn a_near_miss_is_an_error_with_both_names() {
        let misses = [
            ("TIMOUT", "TIMEOUT"),
            ("SECERT", "SECRET"),
            ("timeout", "TIMEOUT"),
            ("PORT", "PORTS"),
            ("IF_NAME", "IFNAME"),
            ("HEARTBEAT_TIME_OUTS", "HEARTBEAT_TIMEOUT"),
        ];
        for (typed, meant) in misses {
            let failure = checked(typed).unwrap_err().to_string();
            assert!(failure.starts_with(&format!("{PREFIX}{meant}: ")), "{failure}");
            assert!(failure.contains(&format!("but {PREFIX}{typed} is")), "{failure}");
        }
    }

    #[test]
    fn other_unknown_names_get_a_warning() {
        for (variables, nearest) in
            [("HOME", "HOST"), ("RANKS RANK", "RANK"), ("HEARTBEAT_SECONDS", "HEARTBEAT_TIMEOUT")]
        {
            let warnings = checked(variables).unwrap();
            let ending = format!("the nearest name is {PREFIX}{nearest}");
            assert!(matches!(&warnings[..], [only] if only.ends_with(&ending)), "{warnings:?}");
        }
    }

    #[test]
    fn names_that_others_read_or_set_pass() {
        let variables = "TIMEOUT NVRTC KERNEL_CACHE TESTS_IN_VM XTASK_PEERS TIMOUT= SERVICE_HOST \
                         SERVICE_PORT_HTTP PORT=tcp://10.0.0.1:80 PORT_80_TCP_ADDR DB_PORT=udp://a:1";
        assert_eq!(checked(variables).unwrap(), [""; 0]);
    }
}
