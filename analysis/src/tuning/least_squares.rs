//! Ordinary least squares, for a few dozen trials and settings.

/// Below this, a pivot shows that the rows cannot tell two columns apart.
const SMALLEST_PIVOT: f64 = 1e-9;

pub(super) struct Fit {
    pub(super) coefficients: Vec<f64>,
    /// `None` if there are no more rows than columns.
    pub(super) standard_errors: Option<Vec<f64>>,
    pub(super) degrees_of_freedom: usize,
}

/// Each row is its inputs and its outcome. `None` if they do not determine every coefficient.
pub(super) fn fit(rows: &[(Vec<f64>, f64)]) -> Option<Fit> {
    let columns = rows.first()?.0.len();
    let product = |i: usize, j: usize| rows.iter().map(|(inputs, _)| inputs[i] * inputs[j]).sum();
    let gram = (0..columns).map(|i| (0..columns).map(|j| product(i, j)).collect());
    let inverse = invert(gram.collect())?;

    let moment = |i: usize| {
        rows.iter()
            .map(|(inputs, outcome)| inputs[i] * outcome)
            .sum()
    };
    let moments: Vec<f64> = (0..columns).map(moment).collect();
    let coefficients: Vec<f64> = inverse.iter().map(|row| dot(row, &moments)).collect();

    let squared_error =
        |(inputs, outcome): &(Vec<f64>, f64)| (outcome - dot(inputs, &coefficients)).powi(2);
    let degrees_of_freedom = rows.len() - columns;
    let variance = rows.iter().map(squared_error).sum::<f64>() / degrees_of_freedom as f64;
    let errors = (0..columns).map(|i| (variance * inverse[i][i]).sqrt());
    Some(Fit {
        standard_errors: (degrees_of_freedom > 0).then(|| errors.collect()),
        coefficients,
        degrees_of_freedom,
    })
}

/// Gauss-Jordan in place. A Gram matrix needs no exchange of rows.
fn invert(mut matrix: Vec<Vec<f64>>) -> Option<Vec<Vec<f64>>> {
    for step in 0..matrix.len() {
        let pivot = std::mem::replace(&mut matrix[step][step], 1.0);
        if pivot < SMALLEST_PIVOT {
            return None;
        }
        let scaled: Vec<f64> = matrix[step].iter().map(|entry| entry / pivot).collect();
        for row in &mut matrix {
            let factor = std::mem::take(&mut row[step]);
            for (entry, by) in row.iter_mut().zip(&scaled) {
                *entry -= factor * by;
            }
        }
        matrix[step] = scaled;
    }
    Some(matrix)
}

fn dot(first: &[f64], second: &[f64]) -> f64 {
    first.iter().zip(second).map(|(a, b)| a * b).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_worked_out_by_hand_is_found_and_twin_columns_are_refused() {
        let points = [(0.0, 1.0), (0.0, 3.0), (1.0, 6.0), (1.0, 8.0)];
        let line = fit(&points.map(|(x, y)| (vec![1.0, x], y))).unwrap();
        assert_eq!(line.coefficients, [2.0, 5.0]);
        assert_eq!(line.standard_errors.unwrap(), [1.0, 2f64.sqrt()]);
        assert!(fit(&points.map(|(x, y)| (vec![1.0, x, x], y))).is_none());
    }
}
