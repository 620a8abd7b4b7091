//! What lies beside a real library of operators: a header for each, and in a package the kernels by type.

use std::path::{Path, PathBuf};
use std::{fs, io};

/// Reads the `ACLNN_OPERATOR`s in the sources of `library`, so that its headers cannot differ from what it exports.
pub fn write(library: &Path, sources: impl Iterator<Item = PathBuf>) -> io::Result<()> {
    let root = library.ancestors().nth(2).expect("a library lies two folders down");
    for source in sources {
        let mut text = fs::read_to_string(source)?;
        if text.contains("base/serving_entries.h") {
            text += &fs::read_to_string("cpp/base/serving_entries.h")?;
        }
        for declaration in text.split("\nACLNN_OPERATOR(").skip(1) {
            let head = declaration.split_once(") {").expect("a body follows").0;
            let words: Vec<&str> = head.split([',', '(', ')', ' ', '\n']).filter(|word| !word.is_empty()).collect();
            let (name, file) = (words[0], format!("include/aclnnop/{}.h", snake_case(words[0])));
            create(&root.join(file), &prototype(name, &words[2..]))?;
            if root.ends_with("op_api") {
                let package =
                    text.split_once(&format!("{}{{\"", words[1])).and_then(|(_, rest)| rest.split('"').next());
                create(&root.join("../op_impl").join(&name["aclnn".len()..]), package.expect("an entry has a label"))?;
            }
        }
    }
    Ok(())
}

fn create(path: &Path, text: &str) -> io::Result<()> {
    fs::create_dir_all(path.parent().expect("a file lies in a folder"))?;
    fs::write(path, text)
}

fn snake_case(name: &str) -> String {
    name.chars().flat_map(|c| c.is_uppercase().then_some('_').into_iter().chain(c.to_lowercase())).collect()
}

/// `words` are each argument's kind and name in turn.
fn prototype(name: &str, words: &[&str]) -> String {
    let parameter = |pair: &[&str]| {
        let c_type = match pair[0] {
            "In" | "MaybeIn" | "Out" | "MaybeOut" | "InOut" | "Fractal" => "const aclTensor *",
            "List" | "MaybeList" | "OutList" => "const aclTensorList *",
            "MaybeInts" => "const aclIntArray *",
            "Scalar" => "const aclScalar *",
            "Text" => "char *",
            plain => plain,
        };
        format!("    {c_type} {},\n", pair[1])
    };
    let parameters: String = words.chunks(2).map(parameter).collect();
    format!(
        "aclnnStatus {name}GetWorkspaceSize(\n{parameters}    uint64_t *workspaceSize, aclOpExecutor **executor);\n"
    )
}
