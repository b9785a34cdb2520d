//! The rules of `docs/architecture.md` that the compiler does not keep.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use syn::visit::{self, Visit};

/// A module's path below the crate's root.
type Module = Vec<String>;

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let paths = paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect()
}

/// Every path that a file mentions, in `use` items or in its code.
#[derive(Default)]
struct Mentions {
    paths: Vec<Vec<String>>,
    prefix: Vec<String>,
}

impl Visit<'_> for Mentions {
    fn visit_use_path(&mut self, path: &syn::UsePath) {
        self.prefix.push(path.ident.to_string());
        visit::visit_use_path(self, path);
        self.prefix.pop();
    }

    fn visit_ident(&mut self, name: &syn::Ident) {
        let is_leaf = self.prefix.last().is_some_and(|last| name != last);
        self.paths.extend(is_leaf.then(|| [self.prefix.clone(), vec![name.to_string()]].concat()));
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }
}

/// For each module of this crate, those that it imports.
fn imports() -> BTreeMap<Module, BTreeSet<Module>> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let module_of = |file: &Path| -> Module {
        let parts = file.strip_prefix(&root).unwrap().with_extension("");
        let parts = parts.iter().map(|part| part.to_str().unwrap().to_owned());
        parts.filter(|part| part != "mod" && part != "lib").collect()
    };
    let files: BTreeMap<_, _> = sources(&root).into_iter().map(|file| (module_of(&file), file)).collect();
    let resolve = |from: &Module, path: &[String]| {
        let mut at = from.clone();
        for part in path {
            match &**part {
                "crate" => at.clear(),
                "super" => drop(at.pop()),
                "self" => {}
                _ if files.contains_key(&[&at[..], std::slice::from_ref(part)].concat()) => at.push(part.clone()),
                _ => break,
            }
        }
        at
    };
    let of_file = |(module, file): (&Module, &PathBuf)| {
        let mut mentions = Mentions::default();
        mentions.visit_file(&syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap());
        let imported = mentions.paths.iter().map(|path| resolve(module, path)).filter(|other| other != module);
        (module.clone(), imported.collect())
    };
    files.iter().map(of_file).collect()
}

#[test]
fn no_module_imports_one_that_imports_it() {
    let mut left = imports();
    assert!(left[&vec!["registry".to_owned()]].contains(&vec!["families".to_owned()]), "the imports were not found");
    while let Some(bottom) = left.iter().find(|(_, own)| own.iter().all(|other| !left.contains_key(other))) {
        left.remove(&bottom.0.clone());
    }
    while let Some(top) = left.keys().find(|module| left.values().all(|own| !own.contains(*module))) {
        left.remove(&top.clone());
    }
    assert!(left.is_empty(), "these import each other: {:?}", left.keys().map(|it| it.join("::")).collect::<Vec<_>>());
}

#[test]
fn shared_code_imports_no_family() {
    let level = |module: &Module| {
        let levels = ["contract", "layers", "families", "registry"];
        module.first().map_or(levels.len(), |top| levels.iter().position(|level| level == top).unwrap())
    };
    for (module, imported) in imports() {
        let above = imported.iter().find(|other| level(other) > level(&module));
        assert_eq!(above, None, "{module:?} imports upwards");
    }
}

#[test]
fn no_message_below_the_command_spells_a_flag() {
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().read_dir().unwrap().flatten();
    let below =
        crates.filter(|entry| entry.file_name() != "relume-cli").flat_map(|entry| sources(&entry.path().join("src")));
    let flag = regex_lite::Regex::new(r#"[ ("`]--[a-z]"#).unwrap();
    for file in below {
        // Cargo's flag is the same for every front.
        let text = fs::read_to_string(&file).unwrap().replace("--features", "");
        let found = text.lines().find(|line| !line.trim_start().starts_with("//") && flag.is_match(line));
        assert_eq!(found, None, "{}: name the setting with `setting(…)`, which each front spells", file.display());
    }
}
