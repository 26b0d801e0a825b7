//! What some of a job's ranks run.

use std::ffi::OsString;

use anyhow::{Result, ensure};

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Program {
    pub(crate) ranks: usize,
    /// Names and values that its ranks get beside the launcher's. Later ones count.
    pub(crate) variables: Vec<[OsString; 2]>,
    /// The file and its arguments.
    pub(crate) command: Vec<OsString>,
}

impl Program {
    pub(crate) fn new(ranks: usize, command: Vec<OsString>) -> Self {
        Self { ranks, variables: Vec::new(), command }
    }

    /// Its ranks, variables and words as numbers, and then those variables and words.
    pub(super) fn to_arguments(&self) -> impl Iterator<Item = OsString> {
        let numbers = [self.ranks, self.variables.len(), self.command.len()];
        let words = self.variables.iter().flatten().chain(&self.command).cloned();
        numbers.into_iter().map(|number| number.to_string().into()).chain(words)
    }

    /// Undoes that, for any number of programs.
    pub(super) fn from_arguments(mut arguments: &[OsString]) -> Result<Vec<Self>> {
        let mut programs = Vec::new();
        while let Some((numbers, rest)) = arguments.split_first_chunk::<3>() {
            let [ranks, variables, words] =
                numbers.each_ref().map(|it| it.to_string_lossy().parse());
            let (variables, words): (usize, usize) = (variables?, words?);
            ensure!(words > 0 && 2 * variables + words <= rest.len(), "a program is cut short");
            let (variables, rest) = rest.split_at(2 * variables);
            let variables = variables.as_chunks().0.to_vec();
            programs.push(Self { ranks: ranks?, variables, command: rest[..words].to_vec() });
            arguments = &rest[words..];
        }
        Ok(programs)
    }
}
