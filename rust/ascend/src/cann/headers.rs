//! Reads a prototype from the headers that are installed beside a library, since `dlsym` cannot tell one from another.

use std::fs;
use std::path::{Path, PathBuf};

use crate::entry::Entry;

/// What a header says of a first call.
pub(super) struct Declaration {
    pub header: PathBuf,
    /// The types before the final two, spelt as in [`Entry::parameters`].
    parameters: Vec<String>,
}

/// The folder of headers that belongs to a library, in CANN and in a package alike.
pub(super) fn folder_of(library: &Path) -> PathBuf {
    library.ancestors().nth(2).unwrap_or(library).join("include")
}

impl Declaration {
    pub fn find(folder: &Path, symbol: &str) -> Option<Self> {
        // CANN has a thousand headers. Each is named after the start of what it declares.
        let plain = |name: &str| name.replace('_', "").to_lowercase();
        let may_declare = |path: &PathBuf| {
            let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".h"));
            stem.is_some_and(|stem| plain(symbol).starts_with(&plain(stem)))
        };
        let folders = [folder.join("aclnnop"), folder.into()];
        let files = folders.iter().filter_map(|folder| fs::read_dir(folder).ok()).flatten().flatten();
        files.map(|file| file.path()).filter(may_declare).find_map(|header| {
            let parameters = parameters(&String::from_utf8_lossy(&fs::read(&header).ok()?), symbol)?;
            Some(Self { header, parameters })
        })
    }

    /// How it differs from our prototype of `entry`, if it does.
    pub fn difference(&self, entry: Entry) -> Option<String> {
        let (header, theirs, ours) = (self.header.display(), &self.parameters, entry.parameters());
        if theirs.len() != ours.len() {
            return Some(format!("{header} declares {} arguments, but we pass {}", theirs.len(), ours.len()));
        }
        let at = theirs.iter().zip(ours).position(|(theirs, ours)| theirs != ours)?;
        Some(format!("{header} declares argument {} as {}, but we pass {}", at + 1, theirs[at], ours[at]))
    }
}

fn without_comments(mut text: &str) -> String {
    let mut code = String::new();
    while let Some(start) = ["/*", "//"].iter().filter_map(|opening| text.find(opening)).min() {
        let closing = if text[start..].starts_with("/*") { "*/" } else { "\n" };
        code.extend([&text[..start], " "]);
        text = text[start + 2..].split_once(closing).map_or("", |(_, rest)| rest);
    }
    code + text
}

fn parameters(header: &str, symbol: &str) -> Option<Vec<String>> {
    let code = without_comments(header);
    let after_name = code.split_once(&format!("{symbol}GetWorkspaceSize"))?.1;
    let list = after_name.trim_start().strip_prefix('(')?.split_once(')')?.0;
    let c_type = |parameter: &str| {
        let mut words = parameter.split(|c: char| c == '*' || c.is_whitespace());
        let name = words.find(|word| !matches!(*word, "" | "const")).unwrap_or_default();
        let name = if name == "int" { "int32_t" } else { name };
        format!("{name}{}", if parameter.contains('*') { "*" } else { "" })
    };
    let mut types: Vec<String> = list.split(',').map(c_type).collect();
    types.truncate(types.len().saturating_sub(2));
    Some(types)
}

#[cfg(test)]
mod tests {
    use super::parameters;

    #[test]
    fn comments_spacing_and_other_declarations_are_passed_over() {
        let header = "/* aclnnAGetWorkspaceSize(int a, int b, int c) // */
            // aclnnAGetWorkspaceSize(int a)
            aclnnStatus aclnnAV2GetWorkspaceSize(bool flag, int group, uint64_t *size, aclOpExecutor **executor);
            ACLNN_API aclnnStatus aclnnAGetWorkspaceSize (const aclTensor* x, /* in, out) */ char   *layout,
                const int64_t count, aclTensor const *out, uint64_t *size, aclOpExecutor **executor); /* open";
        assert_eq!(parameters(header, "aclnnA").unwrap(), ["aclTensor*", "char*", "int64_t", "aclTensor*"]);
        assert_eq!(parameters(header, "aclnnAV2").unwrap(), ["bool", "int32_t"]);
        assert_eq!(parameters(header, "aclnnB"), None);
    }
}
