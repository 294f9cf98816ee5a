//! Keeps a chart's texts from being printed over each other or off its edge.

use super::style::{WIDTH, text_width};

const TEXT_HEIGHT: i32 = 17;
/// Between a point and its label.
const GAP: i32 = 5;

#[derive(Clone, Copy)]
struct Rectangle {
    left: i32,
    top: i32,
    width: i32,
    height: i32,
}

/// The places on a chart that are taken.
#[derive(Default)]
pub(super) struct Room(Vec<Rectangle>);

impl Room {
    pub(super) fn take_point(&mut self, (x, y): (i32, i32)) {
        self.0.push(Rectangle {
            left: x - GAP + 1,
            top: y - GAP + 1,
            width: 2 * GAP - 2,
            height: 2 * GAP - 2,
        });
    }

    /// The top left corner of a label beside a point. `None` if there is no room, and then its tooltip says it.
    pub(super) fn beside(&mut self, (x, y): (i32, i32), text: &str) -> Option<(i32, i32)> {
        let width = text_width(text);
        let above = y - GAP - TEXT_HEIGHT;
        let left = x - GAP - width;
        let corners = [
            (x + GAP, above),
            (left, above),
            (x + GAP, y + GAP),
            (left, y + GAP),
        ];
        corners.into_iter().find(|&corner| self.take(corner, width))
    }

    /// The middle of a tick's text, moved in where it would cross the edge.
    pub(super) fn centred(&mut self, (x, top): (i32, i32), text: &str) -> Option<i32> {
        let width = text_width(text) + 2 * GAP;
        let left = (x - width / 2).min(WIDTH as i32 - width);
        self.take((left, top), width).then_some(left + width / 2)
    }

    fn take(&mut self, (left, top): (i32, i32), width: i32) -> bool {
        let wanted = Rectangle {
            left,
            top,
            width,
            height: TEXT_HEIGHT,
        };
        let is_inside = left >= 0 && left + width <= WIDTH as i32;
        let is_free = is_inside && !self.0.iter().any(|taken| taken.overlaps(wanted));
        if is_free {
            self.0.push(wanted);
        }
        is_free
    }

    /// All but the plot's own area, given by its left, top and bottom.
    pub(super) fn within(left: i32, top: i32, bottom: i32) -> Self {
        let far = 2 * WIDTH as i32;
        let outside = [(left - far, top), (left, top - far), (left, bottom)];
        let square = |(left, top)| Rectangle {
            left,
            top,
            width: far,
            height: far,
        };
        Self(outside.map(square).into())
    }
}

impl Rectangle {
    fn overlaps(self, other: Self) -> bool {
        self.left < other.left + other.width
            && other.left < self.left + self.width
            && self.top < other.top + other.height
            && other.top < self.top + self.height
    }
}
