use candle_core::{Device, Tensor};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use super::*;
use crate::cuda::Kernels;

fn sampler(settings: &Value) -> Sampler {
    let settings: SamplingFields = serde_json::from_str(&settings.to_string()).unwrap();
    Sampler::new(
        SamplingFields {
            seed: Some(1),
            ..settings
        }
        .into(),
        0,
    )
}

#[test]
fn each_setting_shapes_the_distribution_as_defined() {
    let logits = [0.5, 0.3, 0.15, 0.05].map(f32::ln);
    for (settings, expected) in [
        (json!({}), [0.5, 0.3, 0.15, 0.05]),
        (json!({"temperature": 0}), [1.0, 0.0, 0.0, 0.0]),
        (json!({"temperature": 0.5}), [0.685, 0.247, 0.062, 0.007]),
        (json!({"top_k": 2}), [0.625, 0.375, 0.0, 0.0]),
        (json!({"top_p": 0.9}), [0.526, 0.316, 0.158, 0.0]),
        (json!({"min_p": 0.5}), [0.625, 0.375, 0.0, 0.0]),
        (json!({"logit_bias": {"3": 100}}), [0.0, 0.0, 0.0, 1.0]),
        // The prompt is token 0, and the output so far is token 1, twice.
        (
            json!({"presence_penalty": 2f32.ln()}),
            [0.588, 0.176, 0.176, 0.059],
        ),
        (
            json!({"frequency_penalty": 2f32.ln()}),
            [0.645, 0.097, 0.194, 0.065],
        ),
        (
            json!({"repetition_penalty": 2}),
            [0.463, 0.167, 0.278, 0.093],
        ),
    ] {
        let mut sampler = sampler(&settings);
        let mut shares = [0.0f32; 4];
        for _ in 0..4000 {
            shares[sampler.params(&[0], &[1, 1], &[]).pick(&logits) as usize] += 1.0 / 4000.0;
        }
        let is_close = shares
            .iter()
            .zip(expected)
            .all(|(seen, expected)| (seen - expected).abs() < 0.025);
        assert!(is_close, "{settings}: {shares:?}");
    }
}

#[test]
fn tensor_operations_pick_what_the_host_picks() {
    assert_picks_as_the_host(None, 40);
}

#[test]
fn the_cuda_kernel_picks_what_the_host_picks() {
    assert_picks_as_the_host(Some(&Kernels::emulated(64)), 1);
}

fn assert_picks_as_the_host(kernels: Option<&Kernels>, rounds: usize) {
    let settings = [
        json!({}),
        json!({"temperature": 0, "repetition_penalty": 1.5}),
        json!({"temperature": 1.7, "top_k": 20}),
        json!({"top_p": 0.6, "frequency_penalty": 1}),
        json!({"top_k": 50, "top_p": 0.9, "min_p": 0.3, "logit_bias": {"699": 4}}),
    ];
    let mut samplers = settings.each_ref().map(sampler);
    let vocabulary = 1300;
    let mut rng = StdRng::seed_from_u64(3);
    let seen: Vec<_> = (100..400).collect();
    for _ in 0..rounds {
        let values: Vec<f32> = (0..settings.len() * vocabulary)
            .map(|_| rng.random_range(-6.0..6.0))
            .collect();
        let params = samplers
            .each_mut()
            .map(|sampler| sampler.params(&[1, 2], &seen, &[5]));
        let device = Logits::Device {
            rows: Tensor::from_slice(&values, ((), vocabulary), &Device::Cpu).unwrap(),
            kernels: kernels.cloned(),
        };
        assert_eq!(
            device.pick(&params).unwrap(),
            Logits::Host { values, vocabulary }.pick(&params).unwrap()
        );
    }
}
