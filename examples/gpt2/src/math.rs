//! Arithmetic on rows of `f32`, on the calling thread.

/// Rows that start `stride` values apart, or their transpose.
#[derive(Clone, Copy)]
pub struct Grid<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    strides: [usize; 2],
}

impl<'a> Grid<'a> {
    pub fn new(values: &'a [f32], rows: usize, columns: usize, stride: usize) -> Self {
        assert!(rows > 0 && (rows - 1) * stride + columns <= values.len());
        Self {
            values,
            shape: [rows, columns],
            strides: [stride, 1],
        }
    }

    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }
}

/// Adds `scale * left * right` to the rows of `out`, which start `stride` values apart.
pub fn add_product(out: &mut [f32], stride: usize, scale: f32, left: Grid<'_>, right: Grid<'_>) {
    let ([rows, depth], columns) = (left.shape, right.shape[1]);
    assert!(depth == right.shape[0] && columns <= stride);
    assert!((rows - 1) * stride + columns <= out.len());
    let [left_steps, right_steps] =
        [left, right].map(|grid| grid.strides.map(|step| step as isize));
    // SAFETY: the assertions here and in `Grid::new` keep all three within their slices.
    unsafe {
        gemm::gemm(
            rows,
            columns,
            depth,
            out.as_mut_ptr(),
            1,
            stride as isize,
            true,
            left.values.as_ptr(),
            left_steps[1],
            left_steps[0],
            right.values.as_ptr(),
            right_steps[1],
            right_steps[0],
            1.0,
            scale,
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}

pub fn normalize(out: &mut [f32], row: &[f32], gain: &[f32], bias: &[f32], epsilon: f32) {
    let len = row.len() as f32;
    let mean = row.iter().sum::<f32>() / len;
    let variance = row.iter().map(|x| (x - mean) * (x - mean)).sum::<f32>() / len;
    let scale = (variance + epsilon).sqrt().recip();
    for (((out, x), gain), bias) in out.iter_mut().zip(row).zip(gain).zip(bias) {
        *out = (x - mean) * scale * gain + bias;
    }
}

pub fn softmax(row: &mut [f32]) {
    let most = row.iter().copied().fold(f32::MIN, f32::max);
    row.iter_mut().for_each(|x| *x = (*x - most).exp());
    let sum: f32 = row.iter().sum();
    row.iter_mut().for_each(|x| *x /= sum);
}

/// The approximation by tanh that GPT-2 was trained with.
pub fn gelu(x: f32) -> f32 {
    let root = std::f32::consts::FRAC_2_PI.sqrt();
    0.5 * x * (1.0 + (root * (x + 0.044715 * x * x * x)).tanh())
}
