use relume_diagnostic::Result;
use relume_text::Message;
use serde_json::json;

use crate::support::*;

fn render_in(folder: &Folder) -> Result<String> {
    let messages = [("user", " <a> & 'b' "), ("assistant", "Hi")];
    let messages = messages.map(|(role, content)| Message { role: role.into(), content: content.into() });
    folder.causal().unwrap().chat_template().unwrap().render(&messages, true)
}

fn render(template: &str) -> Result<String> {
    render_in(&json_folder(&byte_level_json()).config(json!({"chat_template": template, "eos_token": "<|endoftext|>"})))
}

#[test]
fn templates_run_as_in_transformers() {
    let turns = "{% for m in messages %}\n  {% if m.role == 'tool' %}{% continue %}{% endif %}\n\
                 {{ m['role'].title() }}:{{ m.content.strip() }}{{ eos_token }}\n{% endfor %}\n\
                 {% if add_generation_prompt and tools is none %}Go{% endif %}{{ bos_token }}\n";
    assert_eq!(render(turns).unwrap(), "User:<a> & 'b'<|endoftext|>\nAssistant:Hi<|endoftext|>\nGo");
    assert_eq!(render("{{ messages[0] | tojson }}").unwrap(), r#"{"role": "user", "content": " <a> & 'b' "}"#);
    assert_eq!(render("{% if tools is iterable and tools | length %}tools{% endif %}").unwrap(), "");
    assert_eq!(render("{{ [1] | tojson(indent=2) }}").unwrap(), "[\n  1\n]");
    assert_eq!(render("a {%- generation %}b{% endgeneration -%} c").unwrap(), "abc");
    assert_eq!(render("{{ strftime_now('%d %b %Y') | length }}").unwrap(), "11");
}

#[test]
fn the_template_file_wins_over_the_config() {
    assert!(json_folder(&byte_level_json()).causal().unwrap().chat_template().is_none());
    let named = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]);
    let folder = json_folder(&byte_level_json()).config(json!({"chat_template": named}));
    assert_eq!(render_in(&folder).unwrap(), "plain");
    assert_eq!(render_in(&folder.and("chat_template.jinja", "file")).unwrap(), "file");
}

#[test]
fn a_bad_template_fails_only_when_used() {
    assert_says(render("{% for %}"), &["tokenizer_config.json", "cannot be run"]);
    assert_says(render("{% include 'tokenizer.json' %}"), &["cannot be run"]);
    assert_says(render("{{ raise_exception('Roles must\u{1b} alternate') }}"), &["refuses", "Roles must  alternate"]);
}

#[test]
fn what_real_templates_do_is_within_the_bounds() {
    let gathering = "{% set n = namespace(all=[], last=none) %}{% for m in messages[::-1] %}\
                     {% set n.all = n.all + [{'r': m.role}] %}{% set n.last = loop.index %}{% endfor %}\
                     {{ n.all | map(attribute='r') | join(',') }}{{ n.last }}";
    assert_eq!(render(gathering).unwrap(), "assistant,user2");
    let nested = "{% macro show(x, pad='') %}{{ pad }}{% for k, v in x.items() %}{{ '{}={:>2}'.format(k, v) }}{% endfor %}\
                  {% endmacro %}{{ show({'a': 1}, pad='.') }}\
                  {% for x in [1, [2, [3]]] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}";
    assert_eq!(render(nested).unwrap(), ".a= 1123");
}

#[test]
fn a_long_conversation_is_within_the_bounds() {
    let template = "{% for m in messages %}{{ '<' + m.role + '>' + m.content | trim + '\n' }}{% endfor %}";
    let tokenizer = json_folder(&byte_level_json()).config(json!({"chat_template": template})).causal().unwrap();
    let messages = vec![Message { role: "user".into(), content: "x".repeat(993) }; 4000];
    assert_eq!(tokenizer.chat_template().unwrap().render(&messages, false).unwrap().len(), 4_000_000);
}

#[test]
fn tojson_has_the_options_of_pythons() {
    let dump =
        |options: &str| render(&format!("{{{{ {{'b': ['é😀', 1.0, none, true], 'a': {{}} }} | tojson({options}) }}}}"));
    assert_eq!(dump("").unwrap(), r#"{"b": ["é😀", 1.0, null, true], "a": {}}"#);
    let compact = r#"{"a":{},"b":["\u00e9\ud83d\ude00",1.0,null,true]}"#;
    assert_eq!(dump("ensure_ascii=true, separators=(',', ':'), sort_keys=true").unwrap(), compact);
    assert_eq!(dump("true, none, (',', ':'), true").unwrap(), compact);
    assert!(dump("indent='\t'").unwrap().ends_with("true\n\t],\n\t\"a\": {}\n}"));
    assert_says(dump("skipkeys=true"), &["skipkeys"]);
}

#[test]
fn a_template_sees_every_named_token() {
    let config = json!({"chat_template": "{{ boi_token }}{{ image_token }}", "boi_token": "a", "extra_special_tokens": {"image_token": "b"}});
    assert_eq!(render_in(&json_folder(&byte_level_json()).config(config)).unwrap(), "ab");
}
