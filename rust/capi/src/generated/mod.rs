//! The files that follow from the declarations must be current. `make header` rewrites them.

mod header;
mod shim;

use std::path::Path;

use mie_core::Operator;

use crate::declaration::Declaration;

const COLUMNS: usize = 120;

/// Joins `items` with spaces, in lines that begin with `first` and then with `later`.
fn wrapped(first: &str, items: impl IntoIterator<Item = impl AsRef<str>>, later: &str) -> String {
    let mut lines = vec![first.to_owned()];
    for (at, item) in items.into_iter().enumerate() {
        let (item, line) = (item.as_ref(), lines.last_mut().unwrap());
        match at {
            0 => *line += item,
            _ if line.len() + item.len() < COLUMNS => *line += &format!(" {item}"),
            _ => lines.push(format!("{later}{item}")),
        }
    }
    lines.join("\n")
}

/// `items` with a comma after each but the last, which gets `end`.
fn listed(items: impl IntoIterator<Item = String>, end: &str) -> Vec<String> {
    let mut items: Vec<_> = items.into_iter().collect();
    let last = items.len() - 1;
    items.iter_mut().enumerate().for_each(|(at, item)| *item += if at < last { "," } else { end });
    items
}

#[test]
fn headers_and_schemas_are_current() {
    let mut names =
        [Declaration::all().map(|declared| declared.name).collect(), Operator::ALL.map(Operator::name).to_vec()];
    names.iter_mut().for_each(|names| names.sort_unstable());
    assert_eq!(names[0], names[1], "the core must list the declared operators");

    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let read = |file| std::fs::read_to_string(root.join(file)).unwrap();
    for (file, text) in [
        ("include/mie_ops.h", header::in_c()),
        ("include/mie_ops.hpp", header::with_aliases(&read("include/mie_ops.hpp"))),
        ("torch_shim/csrc/operators.cpp", shim::kernels()),
    ] {
        if std::env::var_os("MIE_OPS_WRITE_HEADER").is_some() && read(file) != text {
            std::fs::write(root.join(file), &text).unwrap();
        }
        assert!(read(file) == text, "{file} is stale: run `make header`");
    }
}
