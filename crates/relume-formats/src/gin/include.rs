//! Follows the `include`s of a gin file that the user names. Those of a checkpoint's could lead anywhere, and are not.

use std::path::{Path, PathBuf};

use relume_diagnostic::{At, Diagnostic, Result};

use super::statement::{self, Statement};
use crate::read_text;

/// T5X's longest chain has seven. Files that include each other meet this too.
const MOST_FILES: usize = 64;

/// Its statements, with those of each file that is found in the place of its `include`.
pub fn statements(path: &Path, files: &mut usize) -> Result<Vec<Statement>> {
    *files += 1;
    if *files > MOST_FILES {
        return Err(Diagnostic::at(
            path,
            format!("its includes go round in a circle, or reach over {MOST_FILES} files"),
        ));
    }
    let mut all = Vec::new();
    for statement in statement::parse(&read_text(path)?).at(path)? {
        let found = if let Statement::Include(name) = &statement { find(name, path) } else { None };
        match found {
            Some(included) => all.extend(statements(&included, files)?),
            None => all.push(statement),
        }
    }
    Ok(all)
}

/// T5X's files name each other from the root of its repository, and gin also looks in the current folder.
fn find(name: &str, from: &Path) -> Option<PathBuf> {
    let from = from.canonicalize().ok()?;
    let mut places = from.ancestors().skip(1).chain([Path::new(".")]).map(|folder| folder.join(name));
    places.find(|path| path.is_file() && path.canonicalize().is_ok_and(|path| path != from))
}
