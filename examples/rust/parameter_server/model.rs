//! A network with one hidden layer, and made-up data for it to learn.

use std::ops::Range;

const INPUTS: usize = 32;
const HIDDEN: usize = 64;
/// Each hidden unit has a weight for each input, a bias, and a weight in the output.
const UNIT: usize = INPUTS + 2;
pub const PARAMETERS: usize = HIDDEN * UNIT;
const BATCH: usize = 8;
const LEARNING_RATE: f32 = 0.1;

/// Numbers from -1 to 1 that depend only on `seed`.
fn noise(seed: u64) -> impl Iterator<Item = f32> {
    (seed << 32..).map(|count| {
        let mixed = count.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (mixed >> 32) as i32 as f32 / i32::MAX as f32
    })
}

pub fn initial() -> Vec<f32> {
    noise(0).take(PARAMETERS).map(|weight| weight * 0.2).collect()
}

/// The mean squared error on one batch, and half its gradient.
pub fn evaluate(parameters: &[f32], batch: u64) -> (f32, Vec<f32>) {
    let (mut loss, mut gradient) = (0.0, vec![0.0; PARAMETERS]);
    for input in Vec::from_iter(noise(batch + 1).take(BATCH * INPUTS)).chunks(INPUTS) {
        let label = (input[0] + input[1] - input[2]).sin() + 0.5 * input[3];
        let activate =
            |unit: &[f32]| (unit[INPUTS] + unit.iter().zip(input).map(|(w, x)| w * x).sum::<f32>()).tanh();
        let hidden = Vec::from_iter(parameters.chunks(UNIT).map(activate));
        let output: f32 = parameters.chunks(UNIT).zip(&hidden).map(|(unit, h)| unit[INPUTS + 1] * h).sum();
        loss += (output - label).powi(2) / BATCH as f32;
        let error = (output - label) / BATCH as f32;
        for ((slopes, unit), h) in gradient.chunks_mut(UNIT).zip(parameters.chunks(UNIT)).zip(hidden) {
            let back = error * unit[INPUTS + 1] * (1.0 - h * h);
            slopes.iter_mut().zip(input).for_each(|(slope, x)| *slope += back * x);
            slopes[INPUTS] += back;
            slopes[INPUTS + 1] += error * h;
        }
    }
    (loss, gradient)
}

/// The loss on batches that no worker trains on.
pub fn test_loss(parameters: &[f32]) -> f32 {
    (0..16).map(|batch| evaluate(parameters, (1 << 30) + batch).0).sum::<f32>() / 16.0
}

/// One step down the mean of `gradients`.
pub fn descend(parameters: &mut [f32], gradients: &[&[f32]]) {
    for (index, parameter) in parameters.iter_mut().enumerate() {
        let sum: f32 = gradients.iter().map(|gradient| gradient[index]).sum();
        *parameter -= LEARNING_RATE * sum / gradients.len() as f32;
    }
}

/// The parameters that one of `count` shards keeps.
pub fn part(shard: usize, count: usize) -> Range<usize> {
    shard * PARAMETERS / count..(shard + 1) * PARAMETERS / count
}
