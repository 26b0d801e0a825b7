use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::address::Address;
use crate::error::{Error, Result};
use crate::listener::Listener;
use crate::network::{Contact, Network, Reach};
use crate::secret::{self, Nonce, Secret};

const PREFIX: &str = "rankwise1-";

/// The listeners of the ids that this process has made and not yet used. They are kept here, and
/// not in the id, so that rank 0 too may hold a copy that has been through text.
static UNUSED: Mutex<Vec<(Nonce, Arc<[Listener]>)>> = Mutex::new(Vec::new());

/// All that ranks need in order to meet once: where rank 0 listens, and a new secret.
///
/// Rank 0's process makes it, and the program passes [its text](Self::to_text) to the others, who
/// `parse` it. Whoever has the text can join, so `Debug` doesn't show it.
#[derive(Clone, PartialEq, Eq)]
pub struct JobId(Parts);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Parts {
    key: Nonce,
    contact: Contact,
}

/// Text that is no [`JobId`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this is not the whole text of a job's id, which starts with {PREFIX:?}")]
#[non_exhaustive]
pub struct JobIdError;

impl JobId {
    /// Starts listening, until rank 0 has met the others or the process ends.
    pub fn new(network: &Network) -> Result<Self> {
        let (id, listeners) = Self::listen(network, false)?;
        UNUSED.lock().push((id.0.key, listeners));
        Ok(id)
    }

    /// At most 1,000 letters, digits and dashes. They hold the job's secret.
    pub fn to_text(&self) -> String {
        let bytes = postcard::to_stdvec(&self.0).expect("its parts are plain data");
        format!("{PREFIX}{}", hex::encode(bytes))
    }

    /// An id and its listeners. For a job on `one_host` they have no network port.
    pub(crate) fn listen(network: &Network, one_host: bool) -> Result<(Self, Arc<[Listener]>)> {
        let reach = if one_host { Reach::Nowhere } else { Reach::Hosts { proven: None } };
        let (contact, listeners) = network.listen(true, reach, None)?;
        let key = secret::nonce().map_err(Error::system("draw a secret"))?;
        Ok((Self(Parts { key, contact }), listeners))
    }

    pub(crate) fn take_listeners(&self) -> Result<Arc<[Listener]>> {
        let taken = UNUSED.lock().extract_if(.., |(key, _)| *key == self.0.key).next();
        let problem = "an id serves once, and rank 0 must be in the process that made it";
        taken.map(|(_, listeners)| listeners).ok_or_else(|| Error::Conflict(problem.into()))
    }

    pub(crate) fn addresses(&self) -> Vec<Address> {
        self.0.contact.local().into_iter().chain(self.0.contact.network()).collect()
    }

    /// The job's secret, when its ranks were also `given` one.
    pub(crate) fn secret(&self, given: &Secret) -> Secret {
        given.and(&self.0.key)
    }
}

impl FromStr for JobId {
    type Err = JobIdError;

    fn from_str(text: &str) -> std::result::Result<Self, JobIdError> {
        // A buffer of fixed length brings zeros along, and a file its line end.
        let text = text.trim_matches(|it: char| it.is_whitespace() || "\0\"'".contains(it));
        let bytes = text.strip_prefix(PREFIX).and_then(|digits| hex::decode(digits).ok());
        match bytes.as_deref().map(postcard::take_from_bytes) {
            Some(Ok((parts, []))) => Ok(Self(parts)),
            _ => Err(JobIdError),
        }
    }
}

impl fmt::Debug for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses: Vec<_> = self.addresses().iter().map(Address::to_string).collect();
        f.debug_struct("JobId").field("addresses", &addresses).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fuzzing::{damaged, seeded};
    use crate::network::MOST_ADDRESSES;

    fn longest() -> JobId {
        let ips = vec!["fd00::1".parse().unwrap(); MOST_ADDRESSES];
        let contact = Contact { local: Some([1; 16]), ips, port: u16::MAX };
        JobId(Parts { key: [0xab; 16], contact })
    }

    #[test]
    fn the_text_is_short_and_reads_back_only_whole() {
        let text = longest().to_text();
        assert!(text.len() <= 1000, "{}", text.len());
        assert_eq!(format!(" {text}\r\n\0\0").parse(), Ok(longest()));
        assert!((0..text.len()).all(|cut| text[..cut].parse::<JobId>().is_err()));
        assert!(format!("{text}00").parse::<JobId>().is_err());
    }

    #[test]
    fn debug_output_does_not_depend_on_the_secret() {
        let mut other = longest();
        other.0.key = [0xcd; 16];
        assert_eq!(format!("{other:?}"), format!("{:?}", longest()));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_damaged_id_is_refused_or_usable(
            bytes in damaged(postcard::to_stdvec(&longest().0).unwrap()),
        ) {
            if let Ok(id) = format!("{PREFIX}{}", hex::encode(bytes)).parse::<JobId>() {
                prop_assert!(id.addresses().len() <= 1 + MOST_ADDRESSES);
                prop_assert_eq!(id.to_text().parse(), Ok(id));
            }
        }
    }
}
