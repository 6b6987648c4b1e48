//! Paths that a file of a checkpoint gives for its other files.

/// Whether `path` is relative, and stays inside the folder that it starts from.
pub fn is_inside(path: &str) -> bool {
    !path.starts_with('/') && !path.contains('\0') && !path.split('/').any(|part| part == "..")
}

/// `name` in `folder`, either of which may be empty.
pub fn join(folder: &str, name: &str) -> String {
    let is_joined = folder.is_empty() || name.is_empty() || folder.ends_with('/');
    [folder, if is_joined { "" } else { "/" }, name].concat()
}
