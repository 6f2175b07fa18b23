//! Splits a sequence's logits into pieces. With a large vocabulary they are gigabytes in all.

use std::ops::Range;

/// 32 MiB in f32. Comparing a piece holds several copies of it.
const MAX_VALUES: usize = 1 << 23;
/// With fewer tokens, decoding the head's weights for each piece would cost more than the product.
const MIN_TOKENS: usize = 32;

/// The rows of each piece of `[tokens, width]` logits. They are equally long, as the cpu backend
/// would take a last piece of a few tokens through another kernel.
pub fn logit_pieces(tokens: usize, width: usize) -> Vec<Range<usize>> {
    let count = tokens.div_ceil((MAX_VALUES / width.max(1)).max(MIN_TOKENS)).max(1);
    (0..count).map(|piece| piece * tokens / count..(piece + 1) * tokens / count).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_cover_every_token_once() {
        assert_eq!(logit_pieces(65, 1 << 18), [0..21, 21..43, 43..65]);
        assert_eq!(logit_pieces(4096, 2048).len(), 1);
    }
}
