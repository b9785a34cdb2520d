use proptest::prelude::*;
use relume_formats::gin::{Gin, Value};

use crate::support::{assert_says, seeded};

const CONFIG: &str = r#"
from __gin__ import dynamic_registration
import __main__ as train_script
from t5x.examples.scalable_t5 import network  # the layout
include 'configs/base.gin'

WIDTH = 8
network.T5Config.emb_dim = %WIDTH
network.T5Config.num_heads = 1
network.T5Config:
  num_heads = 2  # a comment with ' and (

  mlp_activations = ('gelu',  # inside
      'linear')
WIDTH = 24
utils.Data.size = 1
train/utils.Data.size = 2
train/utils.Data.split = \
    ('gs://a#b'
     "\'c")
"#;

#[test]
fn blocks_macros_scopes_and_continuations() {
    let gin = Gin::parse(CONFIG).unwrap();
    let sizes = ["train", "eval"].map(|scope| gin.get_in(scope, "Data.size"));
    assert_eq!((sizes, gin.get_in("eval", "Data.split")), ([Some(&Value::Int(2)), Some(&Value::Int(1))], None));
    let bindings: Vec<_> = gin.bindings().map(|(name, value)| format!("{name} = {value}")).collect();
    let expected = [
        "Data.size = 1",
        r"Data.split = 'gs://a#b\'c'",
        "T5Config.emb_dim = 24",
        "T5Config.mlp_activations = ['gelu', 'linear']",
        "T5Config.num_heads = 2",
    ];
    assert_eq!(bindings, expected);
    assert_eq!([gin.get("other.T5Config.emb_dim"), gin.get("WIDTH")], [Some(&Value::Int(24)); 2]);
    assert_eq!(gin.imports(), ["__gin__.dynamic_registration", "__main__", "t5x.examples.scalable_t5.network"]);
    assert_eq!(gin.includes(), ["configs/base.gin"]);
}

#[test]
fn values() {
    let other = |text: &'static str| (text, Value::Other(text.into()));
    let cases = [
        ("None", Value::None),
        ("False", Value::Bool(false)),
        ("-1_000", Value::Int(-1000)),
        ("1e-06", Value::Float(1e-6)),
        ("('relu')", Value::Text("relu".into())),
        ("('relu',)", Value::List(vec![Value::Text("relu".into())])),
        ("()", Value::List(vec![])),
        ("@train/utils.Data()", Value::Reference("train/utils.Data()".into())),
        other("{'inputs': 16, 'targets': 8}"),
        other("%gin.REQUIRED"),
        other("(1) + (2)"),
    ];
    for (text, value) in cases {
        assert_eq!(Gin::parse(&format!("a.b = {text}")).unwrap().get("a.b"), Some(&value));
    }
}

#[test]
fn cycles_and_deep_values_end() {
    let cycle = Gin::parse("A = %B\nB = %A\nx.y = %A").unwrap();
    assert_eq!(cycle.get("x.y"), Some(&Value::Other("%A".into())));
    assert!(Gin::parse(&format!("x.y = {}{}", "[".repeat(20_000), "]".repeat(20_000))).is_ok());
    let doubling: String = (0..60).map(|i| format!("M{i} = [%M{0}, %M{0}]\n", i + 1)).collect();
    assert_says(Gin::parse(&doubling).unwrap_err(), "too large");
}

#[test]
fn errors_give_the_line() {
    for (text, words) in [
        ("a.b = 1\n\nwords", "line 3: \"words\" is not a binding"),
        ("a.b = (1,\n2)\na.c = [1,", "line 3: the file ends before the closing ']'"),
        ("a.b = 'open\na.c = 'x'", "line 1: a string is not closed"),
        ("a.b =", "line 1: a.b has no value"),
    ] {
        assert_says(Gin::parse(text).unwrap_err(), words);
    }
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn no_text_panics(value in r#"[\]\[(){}'"\\,#%@=:\n .aAxr0é-]{0,16}"#) {
        let _ = Gin::parse(&format!("A = {value}"));
    }
}
