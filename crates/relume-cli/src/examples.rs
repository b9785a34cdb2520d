//! The examples at the end of each `--help`.

use clap::Command;

const OVERVIEW: &str = r#"
relume run google/flan-t5-small "Translate English to German: The house is wonderful."
relume inspect my-t5x-run/
relume chat HuggingFaceTB/SmolLM2-135M-Instruct"#;

/// A command shows those that name it.
const BY_COMMAND: &str = r#"
relume inspect my-t5x-run/
relume inspect model.gguf --tensors --stats --json
relume inspect google/flan-t5-small --html page.html
relume inspect my-lerobot-dataset/
relume run google/flan-t5-small "Translate English to German: The house is wonderful."
relume run my-t5x-run/ --input prompts.csv --json > answers.jsonl
relume run my-t5/ --input tickets.csv --template "Summarize: {Message}" --output answers.csv
relume run model.gguf "Who wrote Emma?" --chat --json-schema author.json
relume run model.gguf "Once upon a time" --temperature 0.8 --max-tokens 100
relume chat HuggingFaceTB/SmolLM2-135M-Instruct --system "Answer briefly."
relume score google/flan-t5-small "Is the sky blue?" --target yes
relume score HuggingFaceTB/SmolLM2-135M-Instruct --input paragraphs.txt
relume embed google/flan-t5-small "Some text" --normalize --json
relume embed google/flan-t5-small --input texts.jsonl --output vectors.jsonl --bad-rows cut
relume act my-octo/ --image table.jpg --instruction "pick up the spoon"
relume act my-octo/ --image frames/ --goal-image goal.png --ensemble --plot actions.svg
relume forward my-t5x-run/ --inputs in.safetensors --outputs out.safetensors
relume forward net.param --inputs photos/ --resize 227x227 --top 3 --labels classes.txt
relume forward net.param --inputs cat.jpg --resize 227x227 --outputs out.safetensors
relume convert my-t5x-run/ my-t5/ --to hf
relume convert HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf --quantize q8
relume convert my-orbax-run/ weights.safetensors --raw --params-only
relume diff my-t5x-run/ my-t5/
relume init config.json fresh/ --seed 1
relume train google/flan-t5-small --data pairs.csv --eval held-out.csv --out tuned/ --steps 500
relume train HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --out adapter/ --lora 16
relume train my-octo/ --data my-lerobot-dataset/ --out tuned/ --steps 2000
relume eval tuned/ --data held-out.csv --against google/flan-t5-small --output compared.csv
relume eval my-t5/ --data reviews.csv --template "Sentiment: {Review}" --labels good,bad
relume eval my-octo/ --data my-lerobot-dataset/ --plot errors.svg
relume eval my-octo/ --data bridge_dataset/ --standardize bridge --camera primary=image_0 --json
relume serve google/flan-t5-small
relume serve my-octo/ --dataset bridge_dataset
relume bench google/flan-t5-small --quantize q8 --batch 16
relume bench net.param --shape 3,227,227
relume list
relume pull google/flan-t5-small
relume rm google/flan-t5-small
relume devices --json
relume completions bash > ~/.local/share/bash-completion/completions/relume
relume completions zsh > ~/.zfunc/_relume
relume completions fish > ~/.config/fish/completions/relume.fish"#;

pub fn add_to(command: Command) -> Command {
    command.after_help(section(OVERVIEW.lines().skip(1))).mut_subcommands(|subcommand| {
        let name = subcommand.get_name().to_owned();
        subcommand.after_help(section(BY_COMMAND.lines().filter(|line| line.split(' ').nth(1) == Some(&name))))
    })
}

fn section<'a>(lines: impl Iterator<Item = &'a str>) -> String {
    lines.fold("Examples:".into(), |section, line| section + "\n  " + line)
}
