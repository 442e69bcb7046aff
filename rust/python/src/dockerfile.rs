//! Parses Dockerfiles for the builder, which is a client. The daemon never calls this.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// The syntax tree, as JSON. A `ValueError` holds the message and the line.
#[pyfunction]
pub fn parse_dockerfile(text: &str) -> PyResult<String> {
    let tree = ::parse_dockerfile::parse(text)
        .map_err(|error| PyValueError::new_err((error.to_string(), error.line())))?;
    serde_json::to_string(&tree).map_err(|error| PyValueError::new_err((error.to_string(), 0)))
}
