//! How a model writes tool calls. No list of formats is kept: the template is asked to write a few made-up calls, and
//! what it puts around their names and arguments is the format.

use serde_json::{Value, json};

use super::{ChatTemplate, Conversation, REASONING_TAGS};
use crate::Tokenizer;

const NAMES: [&str; 2] = ["first_probe", "second_probe"];
const DESCRIPTION: &str = "probe_description";
const ANSWER: &str = "probe_answer";

/// Calls are written as `opening`, a name, `middle` and a JSON object; then `joint` and the next name, or `closing`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolFormat {
    /// Before the first name.
    pub opening: String,
    /// Between a name and its arguments.
    pub middle: String,
    /// Between arguments and the next name. `None` if a message has at most one call.
    pub joint: Option<String>,
    /// After the last arguments.
    pub closing: String,
}

impl ToolFormat {
    /// The tag with which calls start, if they have one. Only then can text come before them.
    pub fn tag(&self) -> Option<&str> {
        let end = self.opening.find(if self.opening.starts_with('<') { '>' } else { ']' })?;
        self.opening.starts_with(['<', '[']).then(|| &self.opening[..=end])
    }

    /// That of Hermes and Qwen, on one line. A model whose template knows no tools is asked for it.
    fn plain() -> Self {
        let (opening, closing) = (r#"<tool_call>{"name": ""#, "}</tool_call>");
        let joint = Some(format!("{closing} {opening}"));
        Self { opening: opening.into(), middle: r#"", "arguments": "#.into(), joint, closing: closing.into() }
    }

    fn write(&self, calls: &[Value]) -> String {
        let call = |call: &Value| {
            let function = &call["function"];
            format!("{}{}{}", function["name"].as_str().unwrap_or_default(), self.middle, function["arguments"])
        };
        let calls = Vec::from_iter(calls.iter().map(call)).join(self.joint.as_deref().unwrap_or_default());
        format!("{}{calls}{}", self.opening, self.closing)
    }
}

impl Tokenizer {
    /// Whether the chat template writes tools and their calls. If not, use [`Conversation::with_tools_as_text`].
    pub fn template_has_tools(&self) -> bool {
        self.chat_template().and_then(ChatTemplate::tool_format).is_some()
    }

    /// How this model is to write its calls.
    pub fn tool_format(&self) -> ToolFormat {
        self.chat_template().and_then(ChatTemplate::tool_format).cloned().unwrap_or_else(ToolFormat::plain)
    }
}

impl ChatTemplate {
    fn tool_format(&self) -> Option<&ToolFormat> {
        self.tool_format.get_or_init(|| self.source().contains("tool_calls").then(|| self.probe()).flatten()).as_ref()
    }

    fn probe(&self) -> Option<ToolFormat> {
        let with_text = self.render_reply(Some(json!({ "role": "assistant", "content": ANSWER })))?;
        let (before, after) = with_text.split_once(ANSWER).filter(|(before, _)| before.contains(DESCRIPTION))?;
        let prompt = self.render_reply(None)?;
        let calls = |count: usize| {
            let call = |name| json!({ "id": "probe0000", "type": "function", "function": { "name": name, "arguments": { "x": 1 } } });
            let calls = Value::from_iter(NAMES[..count].iter().map(call));
            let whole = self.render_reply(Some(json!({ "role": "assistant", "content": "", "tool_calls": calls })))?;
            // A prompt may open the reasoning, which a finished turn lacks.
            let starts = [before, prompt.trim_end().trim_end_matches(REASONING_TAGS[0])];
            let turn = starts.into_iter().find_map(|start| whole.strip_prefix(start.trim_end()))?;
            let up_to_end_token = || Some(turn.split_once(self.token("eos_token")?)?.0);
            Some(turn.strip_suffix(after).or_else(up_to_end_token)?.trim().to_owned())
        };
        let [opening, middle, closing] =
            split_call(&calls(1)?, NAMES[0]).filter(|[opening, ..]| !opening.is_empty())?;
        let joint = calls(2).and_then(|both| {
            let [.., rest] = split_call(&both, NAMES[0])?;
            split_call(&rest, NAMES[1]).map(|[joint, ..]| joint).filter(|joint| !joint.trim().is_empty())
        });
        Some(ToolFormat { opening, middle, joint, closing })
    }

    /// A question with the made-up tools, and then the `reply` or the opening of one.
    fn render_reply(&self, reply: Option<Value>) -> Option<String> {
        let properties = json!({ "x": { "type": "integer", "description": "x" } });
        let parameters = json!({ "type": "object", "properties": properties, "required": ["x"] });
        let tool = |name| json!({ "type": "function", "function": { "name": name, "description": DESCRIPTION, "parameters": parameters } });
        let mut conversation = Conversation { tools: NAMES.map(tool).into(), ..Default::default() };
        let opens = reply.is_none();
        conversation.push("user", "?");
        conversation.messages.extend(reply);
        self.render_conversation(&conversation, opens).ok()
    }
}

/// What comes before the made-up call of this name, between its name and its arguments, and after those.
fn split_call(text: &str, name: &str) -> Option<[String; 3]> {
    let (before, rest) = text.split_once(name)?;
    let (middle, after) = [r#"{"x": 1}"#, r#"{"x":1}"#].into_iter().find_map(|arguments| rest.split_once(arguments))?;
    Some([before, middle, after].map(String::from))
}

impl Conversation {
    /// A normalised conversation in roles and contents alone. The tools are described in the system message; without one,
    /// in a new one if it `needs_system`, or else before the first message, as some templates refuse that role.
    pub fn with_tools_as_text(&self, needs_system: bool) -> Self {
        let format = ToolFormat::plain();
        let (mut turns, mut follows_result) = (Vec::<(&str, String)>::new(), false);
        for message in &self.messages {
            let [role, content] = ["role", "content"].map(|key| message[key].as_str().unwrap_or_default());
            let (own_role, text) = match message["tool_calls"].as_array() {
                Some(calls) => (role, format!("{content}\n{}", format.write(calls)).trim_start().into()),
                None if role == "tool" => ("user", format!("<tool_response>{content}</tool_response>")),
                None => (role, content.into()),
            };
            // Some templates insist that the roles take turns.
            match turns.last_mut().filter(|_| follows_result && own_role == "user") {
                Some((_, last)) => last.extend(["\n", &text]),
                None => turns.push((own_role, text)),
            }
            follows_result = role == "tool";
        }
        if !self.tools.is_empty() {
            let tools = Vec::from_iter(self.tools.iter().map(|tool| tool.get("function").unwrap_or(tool).to_string()));
            let example = format!("{}NAME{}ARGUMENTS{}", format.opening, format.middle, format.closing);
            let help = format!("You can call these tools:\n{}\nTo call one, write {example}", tools.join("\n"));
            match turns.first_mut() {
                Some(("system", text)) => text.extend(["\n\n", &help]),
                Some(("user", text)) if !needs_system => *text = format!("{help}\n\n{text}"),
                _ => turns.insert(0, ("system", help)),
            }
        }
        let mut plain = Self { messages: Vec::new(), tools: Vec::new(), ..self.clone() };
        turns.iter().for_each(|(role, content)| plain.push(role, content));
        plain
    }
}
