use crate::support::*;

#[test]
fn schedules_give_t5xs_rates() {
    let cases: [(&str, &[(u64, f64)]); 7] = [
        ("warmup_steps = 100", &[(0, 1e-8), (50, 0.025), (400, 0.025)]),
        (
            "factors = 'constant * rsqrt_decay'; base_learning_rate = 1.0; warmup_steps = 10000",
            &[(3, 0.01), (40_000, 0.005)],
        ),
        ("factors = 'rsqrt_normalized_decay'; step_offset = 1000", &[(0, 1.0), (5000, 0.5)]),
        ("factors = 'linear_decay'; decay_factor = 0.0001", &[(500, 0.25), (6000, 0.25), (99_000, 1e-8)]),
        ("factors = 'constant*decay_every'", &[(19_999, 0.5), (40_000, 0.125)]),
        (
            "factors = 'cosine_decay'; min_learning_rate = 0.1",
            &[(7, 1.0), (51_000, 0.5), (100_999, 0.1), (101_000, 1.0)],
        ),
        ("factors = 'linear_warmup'; warmup_steps = 0", &[(0, 1.0)]),
    ];
    for (options, rates) in cases {
        let gin = format!("utils.create_learning_rate_scheduler:\n  {}", options.replace("; ", "\n  "));
        for &(step, expected) in rates {
            let rate = recipe(&gin).unwrap().learning_rate(step);
            assert!((rate - expected).abs() < 1e-9 * expected, "{options}: {rate} at {step}");
        }
    }
}

#[test]
fn what_would_change_the_maths_is_refused_by_name() {
    let bindings = [
        "Adafactor.skip_nan_updates = True",
        "Adafactor.factor_map = @adafactor.HParamMap()",
        "Adafactor.weight_decay_rate_lr_exponent = 2",
        "Adafactor.logical_factor_rules = @mine.rules()",
        "Adafactor.decay_rate = %UNDEFINED",
        "Adafactor.epsilon1 = 0",
        "EncoderDecoderModel.optimizer_def = @optimizers.adamw()",
        "EncoderDecoderModel.feature_converter_cls = @seqio.PrefixLMFeatureConverter",
        "EncoderDecoderModel.loss_normalizing_factor = 'MEAN'",
        "EncoderDecoderModel.label_smoothing = 1.0",
        "Trainer.learning_rate_fn = @optax.cosine_decay_schedule()",
        "train.model = @models.DecoderOnlyModel()",
        "MlpBlock.intermediate_dropout_rate = 0.3",
        "T5Config.dropout_rate = -0.1",
        "DatasetConfig.batch_size = 0",
        "DatasetConfig.task_feature_lengths = {'targets': 8}",
        "create_learning_rate_scheduler.steps_per_decay = 0",
    ];
    for binding in bindings {
        let error = recipe(binding).unwrap_err();
        assert!(error.contains(binding.split(' ').next().unwrap()), "{error}");
    }
    assert!(recipe("create_learning_rate_scheduler.factors = 'constant * step'").unwrap_err().contains("\"step\""));
    assert!(recipe("Adafactor.skip_nan_updates = False\ntrain_eval/DatasetConfig.batch_size = 0").is_ok());
}
