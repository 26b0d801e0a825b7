//! A key-value store of Python's, through which ranks meet.

use std::io;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::waiting;

/// An object with `set(key, value)`, and a `get(key)` that gives `None` and doesn't wait.
pub(crate) struct PythonStore(pub(crate) Py<PyAny>);

impl PythonStore {
    fn ask<T>(&self, question: impl FnOnce(&Bound<PyAny>) -> PyResult<T>) -> io::Result<T> {
        let answer = Python::try_attach(|py| {
            question(self.0.bind(py)).map_err(|raised| {
                let text = raised.to_string();
                // Signal handlers run in the store's code too.
                if !raised.is_instance_of::<PyException>(py) {
                    waiting::end_call(raised);
                }
                text
            })
        });
        answer.unwrap_or_else(|| Err("Python is ending".into())).map_err(io::Error::other)
    }
}

impl rankwise::Store for PythonStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.ask(|store| {
            store.call_method1("set", (key, PyBytes::new(store.py(), value))).map(drop)
        })
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.ask(|store| store.call_method1("get", (key,))?.extract())
    }
}
