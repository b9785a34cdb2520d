//! A JSON Schema, and the narrower one that llguidance is given. Whatever is valid under that is valid under this.

use relume_diagnostic::{Diagnostic, Result};
use serde_json::{Map, Value, json};

use super::MAX_BYTES;
use super::vocabulary::Alphabet;

/// The keywords whose value is a schema or a list of them, and those whose value names some.
const SUBSCHEMAS: [&str; 7] =
    ["items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"];
const NAMED_SUBSCHEMAS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
/// The most bytes that copies of definitions may add.
const MAX_INLINED_BYTES: usize = 4 * MAX_BYTES;

#[derive(Debug)]
pub struct Schema {
    root: Value,
    /// If not, keywords that cannot be enforced are passed over.
    is_strict: bool,
}

impl Schema {
    /// The error continues the name of a setting.
    pub fn new(given: &Value, is_strict: bool) -> Result<Self> {
        let mut root = if *given == true { json!({}) } else { given.clone() };
        if !root.is_object() || root.to_string().len() > MAX_BYTES {
            return Err(Diagnostic::input(format!("must be a JSON object of up to {MAX_BYTES} bytes")));
        }
        inline_alternatives(&mut root);
        let mut schema = Self { root, is_strict };
        // Before objects are closed, which could make alternatives look disjoint that are not.
        super::check(&format!("start: {}", schema.rule(schema.root.clone())))?;
        close_objects(&mut schema.root);
        Ok(schema)
    }

    /// As the right side of a Lark rule, for a vocabulary with this alphabet.
    pub(super) fn lark(&self, alphabet: &Alphabet) -> Result<String> {
        let (mut root, mut needed) = (self.root.clone(), String::new());
        // A pattern could lead into a string that only a missing character can finish.
        let is_writable = |c: char| alphabet.spells('\\') || !(c == '"' || c.is_control());
        let spellable = alphabet.pattern(is_writable).map(|pattern| json!({ "pattern": format!("^{pattern}$") }));
        visit(&mut root, &mut |node| needed.push_str(&literals(node)));
        visit(&mut root, &mut |node| {
            if let Some(spellable) = spellable.as_ref().filter(|_| has_any(node, &["pattern", "format"])) {
                let others = node.entry("allOf").or_insert(json!([])).as_array_mut();
                others.into_iter().for_each(|others| others.push(spellable.clone()));
            }
        });
        alphabet.require(&needed).map(|()| self.rule(root))
    }

    fn rule(&self, mut root: Value) -> String {
        // Free whitespace lets a model that has lost its way write nothing else.
        root["x-guidance"] = json!({ "whitespace_pattern": " ", "lenient": !self.is_strict });
        format!("%json {root}")
    }
}

/// Unknown keys mean nothing in a schema, so a sample answer or a wrapper around a schema would allow any JSON.
pub(super) fn check_purpose(given: &Value) -> Result<()> {
    const SHAPES: [&str; 11] =
        ["type", "enum", "const", "$ref", "properties", "items", "prefixItems", "anyOf", "oneOf", "allOf", "pattern"];
    const OTHERS: &str = "$schema $id $comment $anchor title description default examples deprecated readOnly writeOnly \
        required minProperties maxProperties propertyNames dependentRequired dependentSchemas unevaluatedProperties \
        minItems maxItems uniqueItems contains minContains maxContains unevaluatedItems minLength maxLength format \
        minimum maximum exclusiveMinimum exclusiveMaximum multipleOf not if then else";
    let Some(root) = given.as_object().filter(|root| !has_any(root, &SHAPES)) else { return Ok(()) };
    let is_keyword = |key: &str| OTHERS.split(' ').chain(SUBSCHEMAS).chain(NAMED_SUBSCHEMAS).any(|known| known == key);
    match root.keys().find(|key| !is_keyword(key)) {
        None => Ok(()),
        Some(_) if root.contains_key("schema") => {
            Err(Diagnostic::input("is a wrapper around a schema; give what is under its key \"schema\""))
        }
        Some(key) => Err(Diagnostic::input(format!("has the key {key:?}, but no \"type\" to say what the answer is"))),
    }
}

fn has_any(node: &Map<String, Value>, keywords: &[&str]) -> bool {
    keywords.iter().any(|keyword| node.contains_key(*keyword))
}

/// Calls `each` with every subschema, and then with the schema.
fn visit(schema: &mut Value, each: &mut dyn FnMut(&mut Map<String, Value>)) {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(|schema| visit(schema, each)),
        Value::Object(node) => {
            for (keyword, value) in node.iter_mut() {
                if SUBSCHEMAS.contains(&&**keyword) {
                    visit(value, each);
                } else if let Some(named) = value.as_object_mut().filter(|_| NAMED_SUBSCHEMAS.contains(&&**keyword)) {
                    named.values_mut().for_each(|schema| visit(schema, each));
                }
            }
            each(node);
        }
        _ => {}
    }
}

/// llguidance takes a `oneOf` whose alternatives it sees to be disjoint, and does not look behind a reference. Pydantic
/// writes its tagged unions with those.
fn inline_alternatives(root: &mut Value) {
    let (original, mut inlined) = (root.clone(), 0);
    visit(root, &mut |node| {
        for alternative in node.get_mut("oneOf").and_then(Value::as_array_mut).into_iter().flatten() {
            let reference = alternative.as_object().filter(|it| it.len() == 1).and_then(|it| it.get("$ref")?.as_str());
            let definition = reference.and_then(|reference| original.pointer(reference.strip_prefix('#')?));
            if let Some(definition) = definition.filter(|_| inlined < MAX_INLINED_BYTES) {
                inlined += definition.to_string().len();
                *alternative = definition.clone();
            }
        }
    });
}

/// An object that lists its properties gets no others, unless its schema speaks of them. Where objects are put together
/// from several schemas, no one of them has the whole list.
fn close_objects(root: &mut Value) {
    let mut is_composed = false;
    visit(root, &mut |node| {
        let has_parts = node.get("allOf").and_then(Value::as_array).is_some_and(|parts| parts.len() > 1);
        let has_own_rules = has_any(node, &["properties", "required", "minProperties"]);
        is_composed |= has_parts || (has_own_rules && has_any(node, &["allOf", "anyOf", "oneOf", "$ref"]));
    });
    visit(root, &mut |node| {
        let Some(listed) = node.get("properties").and_then(Value::as_object).filter(|it| !it.is_empty()) else {
            return;
        };
        let mut required =
            node.get("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
        let lists_all = required.all(|name| listed.contains_key(name));
        if lists_all && !is_composed && !has_any(node, &["additionalProperties", "patternProperties", "minProperties"])
        {
            node.insert("additionalProperties".into(), false.into());
        }
    });
}

/// The text that a schema names outright: its punctuation, its keys and its constants.
fn literals(node: &Map<String, Value>) -> String {
    let listed = |keyword: &str| match node.get(keyword) {
        Some(Value::Array(items)) => &items[..],
        other => other.map_or(&[][..], std::slice::from_ref),
    };
    let of_type = |name: &Value| match name.as_str() {
        Some("object") => "{}\":,",
        Some("array") => "[],",
        Some("string") => "\"",
        Some("number" | "integer") => "0123456789",
        Some("boolean") => "truefalse",
        Some("null") => "null",
        _ => "",
    };
    let constants = listed("enum").iter().chain(node.get("const"));
    let keys = node.get("properties").and_then(Value::as_object).into_iter().flat_map(Map::keys);
    let keys = keys.map(|key| format!("{{{}:}}", Value::from(&**key)));
    let types =
        listed("type").iter().filter(|_| !has_any(node, &["enum", "const"])).map(|name| of_type(name).to_owned());
    constants.chain(listed("required")).map(Value::to_string).chain(keys).chain(types).collect()
}
