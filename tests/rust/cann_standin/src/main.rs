//! Prints the stand-in's folder. `cann_standin FOLDER [OPERATOR...]` first makes a copy there without those operators.

use std::path::Path;
use std::{env, io};

use cann_standin::Installation;

fn main() -> io::Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let installation = match arguments.split_first() {
        None => Installation::complete(),
        Some((folder, operators)) => {
            Installation::without(Path::new(folder), &operators.iter().map(String::as_str).collect::<Vec<_>>())?
        }
    };
    println!("{}", installation.home().display());
    Ok(())
}
