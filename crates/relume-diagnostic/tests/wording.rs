//! A diagnostic keeps what it mentions as data, however it is nested.

use std::path::Path;

use relume_diagnostic::{At, Diagnostic, Kind, Result, Wording, config_field, message, setting};

struct Discreet;

impl Wording for Discreet {
    fn setting(&self, name: &str, value: Option<&str>) -> String {
        format!("<{name} {value:?}>")
    }

    fn path(&self, _: &Path) -> String {
        "a file".into()
    }
}

#[test]
fn a_front_spells_the_paths_and_settings_of_a_nested_diagnostic() {
    let inner =
        Diagnostic::at("/srv/model", "it is too large").remedy(message!("try {}", setting("quantize").to("q8")));
    let outer = Diagnostic::warning(message!("there is no draft ({})", inner));
    assert_eq!(outer.worded(&Discreet), r#"there is no draft (a file: it is too large; try <quantize Some("q8")>)"#);
    assert_eq!(outer.to_string(), "there is no draft (/srv/model: it is too large; try `quantize` = q8)");
}

#[test]
fn quoted_text_stays_text() {
    let name = "--force {} `step`";
    let said = message!("{name:?} needs {}", config_field("heads", 4)).worded(&Discreet);
    assert_eq!(said, "\"--force {} `step`\" needs the override heads=4");
}

#[test]
fn naming_a_file_keeps_the_kind_and_an_earlier_subject() {
    let at = |error: Diagnostic| Result::<()>::Err(error).at(Path::new("outer")).unwrap_err();
    assert_eq!(at(Diagnostic::at_row("inner", 3, "it is empty")).to_string(), "inner: line 3: it is empty");
    let of_setting = at(Diagnostic::of_setting(setting("step"), "is too large"));
    assert_eq!((of_setting.kind(), &*of_setting.to_string()), (Kind::Input, "outer: `step` is too large"));
}
