//! Chat templates and tokenizers are small programs.

use std::fs;

use super::*;

const ENDLESS: &str = "the chat template does not finish";
const LONG: &str = "it is too long";

/// Feeds a value through `step` very often, and then does `end`.
fn grown(step: &str, end: &str) -> String {
    format!(
        "{{% set n = namespace(a='a', b='a') %}}{{% for i in range(999) %}}{{% for j in range(999) %}}\
         {{% set n.a = {step} %}}{{% endfor %}}{{% endfor %}}{{{{ {end} }}}}"
    )
}

#[test]
fn a_template_cannot_run_grow_or_nest_without_end() {
    let wide = (0..12).fold("1".to_owned(), |inner, _| format!("[{inner}] * 30"));
    let cases = [
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}".into(), ENDLESS),
        (format!("{{% for a in range(9999) %}}{}{{% endfor %}}", "x".repeat(99_999)), ENDLESS),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}".into(), "recursion limit"),
        (grown("n.a ~ n.a", "n.a"), ENDLESS),
        (grown("n.a | tojson", "n.a"), ENDLESS),
        (grown("[n.a]", "n.a"), ENDLESS),
        (grown("dict(a=n.a)", "n.a | tojson"), ENDLESS),
        (grown("namespace(a=n.a)", "1"), ENDLESS),
        (grown("n.a | batch(1) | list", "n.a"), ENDLESS),
        (grown("n", "n"), ENDLESS),
        (format!("{{% set a = 1 %}}{}{{{{ a ~ '' }}}}", "{% set a = [a, a, a, a, a] %}".repeat(25)), ENDLESS),
        ("{% macro f(a) %}{{ f({'a': a, 'b': a, 'c': a, 'd': a, 'e': a}) }}{% endmacro %}{{ f('a' * 999) }}".into(), ENDLESS),
        (format!("{{{{ {wide} == {wide} }}}}"), ENDLESS),
        ("{{ 'a' * 99999999 }}".into(), ENDLESS),
        ("{% set s = 'a' * 999999 %}{{ s.replace('a', s) }}".into(), ENDLESS),
        ("{{ '{:99999999999}'.format(1) }}".into(), ENDLESS),
        ("{{ ('{0}' * 99999).format('a' * 999999) }}".into(), ENDLESS),
        ("{{ [[1]] | tojson(indent=99999999999) }}".into(), ENDLESS),
        ("{% set s = 'é' * 400000 %}{% for i in range(9999) %}{% for j in range(9999) %}{{ s[-1] }}{% endfor %}{% endfor %}".into(), ENDLESS),
        (format!("{{{{ a{} }}}}", " + a".repeat(99_999)), LONG),
        (format!("{{{{ {}1 }}}}", "-".repeat(99_999)), LONG),
        (format!("{{% if a %}}{}{{% endif %}}", "{% elif a %}".repeat(99_999)), LONG),
        // The deepest that the limits on tokens allow.
        (format!("{{% if a %}}{}{{% endif %}}{{{{ f() }}}}", "{% elif a %}".repeat(12_490)), "f is unknown"),
        (format!("{{{{ {}f() }}}}", "-".repeat(1990)), "f is unknown"),
    ];
    let model = chat_model();
    for (template, words) in &cases {
        fs::write(model.path().join("chat_template.jinja"), template).unwrap();
        println!("{template:.200}");
        run(&model, &["hei", "--chat"]).refuses(&["chat_template.jinja", words]);
    }
}

#[test]
fn a_tokenizer_cannot_inflate_or_stall_a_prompt() {
    let replace =
        |pattern, content: &str| json!({"type": "Replace", "pattern": {"Regex": pattern}, "content": content});
    let sequence = |steps: Vec<Value>| json!({"type": "Sequence", "normalizers": steps});
    let single = vec![json!({"SpecialToken": {"id": "s"}}); 50_000];
    let template =
        json!({"type": "TemplateProcessing", "single": single, "special_tokens": {"s": {"ids": vec![0; 50_000]}}});
    let cases = [
        ("normalizer", sequence(vec![replace("a", "aa"); 60]), "inflate"),
        ("normalizer", replace("a", &"a".repeat(1 << 20)), "bytes"),
        ("normalizer", sequence(vec![replace("a", "a"); 1000]), "64 steps"),
        ("normalizer", replace("((a{1000}){1000}){1000}", ""), "not supported"),
        ("pre_tokenizer", json!({"type": "FixedLength", "length": 0}), "cannot run"),
        ("post_processor", template, "ids to each prompt"),
        ("added_tokens", json!([{"id": 4_000_000_000_u32, "content": "b"}]), "limit"),
    ];
    let model = chat_model();
    for (key, value, words) in &cases {
        let file = json!({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}, *key: value});
        fs::write(model.path().join("tokenizer.json"), file.to_string()).unwrap();
        run(&model, &[&"a".repeat(2000)]).refuses(&["tokenizer.json", words]);
    }
}
