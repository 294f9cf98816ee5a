//! A layer's projections and its MLP, dense or a mixture of experts.

use crate::Result;
use crate::compute::{Compute, Load};
use crate::shape::{Activation, Experts};
use crate::weights::{Checkpoint, Name, Role, Weights};

/// Projections of one input, stacked so that they are one multiplication.
pub(super) struct Linear<C: Compute> {
    /// More than one only where the projections are quantized differently.
    parts: Vec<C::Matrix>,
    bias: Option<C::Rows>,
}

impl<C: Compute> Linear<C> {
    pub(super) fn load(on: &C, checkpoint: &Checkpoint, names: &[Name]) -> Result<Self> {
        let parts = Weights::stack(
            names
                .iter()
                .map(|&name| checkpoint.matrix(name))
                .collect::<Result<_>>()?,
        );
        let biases = || {
            names
                .iter()
                .map(|name| checkpoint.vector(name.bias()))
                .collect::<Result<Vec<_>>>()
        };

        Ok(Self {
            parts: parts
                .iter()
                .map(|part| on.matrix(part))
                .collect::<Result<_>>()?,
            bias: checkpoint
                .has(names[0].bias())
                .then(|| on.vector(biases()?.concat()))
                .transpose()?,
        })
    }

    pub(super) fn apply(&self, on: &C, input: &C::Rows) -> Result<C::Rows> {
        self.bias
            .iter()
            .try_fold(on.multiply(&self.parts, input)?, |product, bias| {
                on.add(product, bias)
            })
    }
}

struct Dense<C: Compute> {
    gate_up: Linear<C>,
    down: Linear<C>,
}

pub(super) struct Mlp<C: Compute> {
    /// Just one, without a router.
    experts: Vec<Dense<C>>,
    router: Option<(Linear<C>, Experts)>,
    activation: Activation,
}

impl<C: Compute> Mlp<C> {
    pub(super) fn load(on: &C, checkpoint: &Checkpoint, layer: usize) -> Result<Self> {
        let mixture = checkpoint.shape.layers[layer].experts;
        let dense = |expert: usize| {
            let [gate, up, down] = [Role::Gate, Role::Up, Role::Down]
                .map(|role| role.of(layer).of_expert(mixture.map(|_| expert)));
            Ok(Dense {
                gate_up: Linear::load(on, checkpoint, &[gate, up])?,
                down: Linear::load(on, checkpoint, &[down])?,
            })
        };

        let router = mixture
            .map(|_| Linear::load(on, checkpoint, &[Role::Router.of(layer)]))
            .transpose()?;
        Ok(Self {
            experts: (0..mixture.map_or(1, |mixture| mixture.count))
                .map(dense)
                .collect::<Result<_>>()?,
            router: router.zip(mixture),
            activation: checkpoint.shape.activation,
        })
    }

    pub(super) fn apply(&self, on: &C, input: &C::Rows) -> Result<C::Rows> {
        let through = |expert: &Dense<C>, rows: &C::Rows| {
            expert.down.apply(
                on,
                &on.gate(&expert.gate_up.apply(on, rows)?, self.activation)?,
            )
        };
        let Some((router, mixture)) = &self.router else {
            return through(&self.experts[0], input);
        };
        let loads = route(&on.to_host(router.apply(on, input)?)?, *mixture);
        on.mix(input, &loads, |load| {
            through(&self.experts[load.expert], &on.select(input, &load.tokens)?)
        })
    }
}

/// Each token goes to the experts with its highest logits. Only the experts that get any are listed.
fn route(logits: &[f32], mixture: Experts) -> Vec<Load> {
    let mut loads: Vec<_> = (0..mixture.count)
        .map(|expert| Load {
            expert,
            ..Load::default()
        })
        .collect();
    for (token, logits) in (0..).zip(logits.chunks_exact(mixture.count)) {
        let mut order: Vec<_> = (0..mixture.count).collect();
        order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        let odds = |&expert: &usize| (logits[expert] - logits[order[0]]).exp();
        let total: f32 = order[..if mixture.renormalizes {
            mixture.used
        } else {
            mixture.count
        }]
            .iter()
            .map(odds)
            .sum();

        for expert in &order[..mixture.used] {
            loads[*expert].tokens.push(token);
            loads[*expert].weights.push(odds(expert) / total);
        }
    }
    loads.retain(|load| !load.tokens.is_empty());
    loads
}
