//! What a failed download leaves in place of a file.

pub const EMPTY: &str = "the file is empty; download or copy it again";
pub const LFS_POINTER: &str = "it is a Git LFS pointer and not the file itself; run `git lfs pull` in its repository";
pub const WEB_PAGE: &str = "it is a web page and not the file itself; download it again from its raw address";
pub const CUT_SHORT: &str = "the file is cut short; download or copy it again";

/// Git LFS pointers are smaller than this.
pub const POINTER_BYTES: u64 = 1024;

/// Why a file that starts with these bytes is not what its name promises, if that is plain to see.
pub fn describe(start: &[u8]) -> Option<&'static str> {
    let text = start[..start.len().min(256)].trim_ascii_start();
    let opens_with = |tag: &&str| text.get(..tag.len()).is_some_and(|found| found.eq_ignore_ascii_case(tag.as_bytes()));
    if start.is_empty() {
        Some(EMPTY)
    } else if is_lfs_pointer(start) {
        Some(LFS_POINTER)
    } else {
        ["<!doctype", "<html", "<head", "<?xml"].iter().any(opens_with).then_some(WEB_PAGE)
    }
}

pub fn is_lfs_pointer(start: &[u8]) -> bool {
    start.starts_with(b"version https://git-lfs")
}
