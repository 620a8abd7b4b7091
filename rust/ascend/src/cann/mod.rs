//! Everything that touches CANN's libraries.

mod acl;
mod descriptors;
mod launch;
mod library;
mod runtime;
mod search;

pub(crate) use acl::{Executor, Status};
pub(crate) use descriptors::{Argument, Descriptors};
pub(crate) use launch::Failure;
pub(crate) use runtime::Runtime;
pub(crate) use search::{bind, describe_operator_files};
