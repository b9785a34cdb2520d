use crate::support::*;

#[test]
fn a_profile_accounts_for_the_run() {
    let jobs: [(_, &[_], _); 3] = [
        ("t5-mt5", &["--prompt-tokens=8", "--new-tokens=4"], "attention"),
        ("octo-mean-of-obs", &[], "convolution"),
        ("ncnn-pnnx-unet", &["--shape=3,8,12"], "convolution"),
    ];
    for (name, flags, wanted) in jobs {
        let figures = relume("bench", model(name), flags).args(["--runs=1", "--profile", "--json"]).json();
        let (profile, number) = (&figures["profile"], |value: &serde_json::Value| value.as_f64().unwrap());
        let operations = profile["operations"].as_array().unwrap();
        assert!(operations.iter().map(|operation| number(&operation["ms"])).sum::<f64>() <= number(&profile["ms"]));
        assert!(
            operations.iter().any(|operation| operation["name"] == wanted && number(&operation["arithmetic_ms"]) > 0.0)
        );
        assert_eq!(figures["prepared_latency_ms"].is_number(), name.starts_with("octo"));
    }
    assert!(relume("bench", model("t5-mt5"), jobs[0].1).args(["--runs=1", "--profile"]).text().contains("roofline"));
}

#[test]
fn a_flag_that_would_change_nothing_is_refused() {
    for (name, flag) in [("octo-mean-of-obs", "--prompt-tokens=8"), ("ncnn-pnnx-unet", "--bf16")] {
        let refusal = relume("bench", model(name), &[flag]).output().unwrap();
        assert!(!refusal.status.success() && String::from_utf8_lossy(&refusal.stderr).contains("leave out"), "{flag}");
    }
}

#[test]
fn bf16_changes_a_score_a_little() {
    let score = |flags: &[&str]| {
        let score = relume("score", model("llama-3-tied"), flags).with_tokenizer().args(["the kirja", "--json"]).json();
        score["log_likelihood"].as_f64().unwrap()
    };
    let change = (score(&["--bf16"]) / score(&[]) - 1.0).abs();
    assert!(0.0 < change && change < 0.01, "{change}");
    relume("score", model("llama-3-tied"), &["--bf16", "--exact"]).assert().code(2);
}
