use bloomery_checkpoint::FloatType;

use super::*;

/// One row of `(id, position)`, with a tensor that repeats each id.
fn pass(tokens: &[(u32, i64)]) -> Pass {
    let (ids, positions): (Vec<_>, _) = tokens.iter().copied().unzip();
    let values: Vec<_> = ids.iter().map(|&id| id as f32).collect();
    let tensors = vec![("x".into(), Tensor::from_f32(FloatType::F32, &[ids.len(), 1], &values))];
    Pass { batch: 1, ids, positions: Some(positions), tensors, ..Pass::default() }
}

fn prompt(ids: &[u32]) -> Vec<(u32, i64)> {
    ids.iter().copied().zip(0..).collect()
}

/// The ids of each sequence, which its tensor must repeat.
fn sequences(passes: Vec<Pass>) -> Vec<Vec<u32>> {
    let ids = |Sequence { ids, tensors, .. }| {
        assert_eq!(tensors[0].1.to_f32().unwrap(), Vec::from_iter(ids.iter().map(|&id| id as f32)));
        ids
    };
    last_request(&[passes]).sequences.into_iter().map(ids).collect()
}

#[test]
fn a_warm_up_before_and_a_health_check_after_are_left_out() {
    let passes =
        [prompt(&[7, 8, 9]), prompt(&[1, 2]), vec![(3, 2), (4, 3)], vec![(5, 4)], prompt(&[0])];
    let passes: Vec<_> = passes.iter().map(|tokens| pass(tokens)).collect();
    assert_eq!(last_request(std::slice::from_ref(&passes)).sequences[0].prefill, 4);
    assert_eq!(sequences(passes), [[1, 2, 3, 4, 5]]);
}

#[test]
fn packed_sequences_may_decode_at_consecutive_positions() {
    let both = [prompt(&[1, 2, 3]), prompt(&[4, 5, 6, 7])].concat();
    let passes = vec![pass(&both), pass(&[(8, 3), (9, 4)]), pass(&[(10, 5)])];
    assert_eq!(sequences(passes), [vec![1, 2, 3, 8], vec![4, 5, 6, 7, 9, 10]]);
}

#[test]
fn a_cached_prefix_is_taken_from_the_request_that_made_it() {
    assert_eq!(
        sequences(vec![pass(&prompt(&[1, 2, 3, 4])), pass(&[(5, 2), (6, 3)])]),
        [[1, 2, 5, 6]]
    );
}

#[test]
fn tokens_that_could_continue_either_of_two_sequences_continue_neither() {
    let both = [prompt(&[1, 2, 3]), prompt(&[4, 5, 6])].concat();
    let passes = vec![pass(&both), pass(&[(7, 3)])];
    assert_eq!(last_request(std::slice::from_ref(&passes)).stray, Some(3));
    assert_eq!(sequences(passes), [[1, 2, 3], [4, 5, 6]]);
}

#[test]
fn nothing_is_continued_past_a_change_of_the_cache() {
    let shifted = Pass { follows_gap: true, ..pass(&[(5, 2)]) };
    assert_eq!(sequences(vec![pass(&prompt(&[1, 2, 3, 4])), shifted]), [[1, 2, 3, 4]]);
}

/// `pass`, with logits whose likeliest token after its last is `next`.
fn predicting(next: u32, mut pass: Pass) -> Pass {
    let logits: Vec<_> = (0..16).map(|id| f32::from(id == next)).collect();
    pass.tensors.push((Role::HEAD.into(), Tensor::from_f32(FloatType::F32, &[1, 16], &logits)));
    pass
}

#[test]
fn a_greedy_token_at_a_wrong_position_still_continues_its_sequence() {
    for positions in [[0, 0], [2, 3], [4, 5]] {
        let steps = [predicting(5, pass(&[(4, positions[0])])), pass(&[(5, positions[1])])];
        let passes = [predicting(4, pass(&prompt(&[1, 2, 3])))].into_iter().chain(steps);
        assert_eq!(sequences(passes.collect()), [[1, 2, 3, 4, 5]], "{positions:?}");
    }
}

#[test]
fn sampled_tokens_that_all_claim_position_0_are_not_dropped_in_silence() {
    let passes = vec![pass(&prompt(&[1, 2, 3])), pass(&[(4, 0)]), pass(&[(5, 0)])];
    assert_eq!(last_request(&[passes]).stray, Some(0));
}

#[test]
fn drafted_tokens_that_are_taken_back_leave_one_sequence() {
    let drafts = [vec![(4, 3), (9, 4), (9, 5)], vec![(5, 4), (6, 5), (9, 6)], vec![(7, 6), (8, 7)]];
    let passes = [prompt(&[1, 2, 3])].into_iter().chain(drafts).map(|tokens| pass(&tokens));
    assert_eq!(sequences(passes.collect()), [[1, 2, 3, 4, 5, 6, 7, 8]]);
}

#[test]
fn a_new_request_is_not_joined_to_the_last_because_their_lengths_fit() {
    let passes = vec![
        pass(&prompt(&[1, 2, 3, 4, 5, 1, 2])),
        predicting(9, pass(&prompt(&[6, 7, 8]))),
        predicting(9, pass(&[(9, 3)])),
        pass(&[(10, 4), (11, 5)]),
        // Only the first request is long enough to hold what comes before this.
        pass(&[(12, 6)]),
    ];
    assert_eq!(last_request(std::slice::from_ref(&passes)).stray, Some(4));
    assert_eq!(sequences(passes), [[6, 7, 8, 9]]);
}

#[test]
fn a_marked_cache_or_a_stream_tells_sequences_of_one_length_apart() {
    let marked = |marks, tokens: &[(u32, i64)]| Pass { marks, ..pass(tokens) };
    let passes = vec![
        marked([None, Some(1)], &prompt(&[1, 2, 3])),
        marked([None, Some(2)], &prompt(&[4, 5, 6])),
        marked([Some(1), Some(3)], &[(7, 3)]),
    ];
    assert_eq!(sequences(passes), [[1, 2, 3, 7]]);

    let both = [prompt(&[1, 2, 3]), prompt(&[4, 5, 6])].concat();
    let passes = vec![
        Pass { streams: Some(vec![0, 0, 0, 1, 1, 1]), ..pass(&both) },
        Pass { streams: Some(vec![1, 0]), ..pass(&[(8, 3), (7, 3)]) },
    ];
    assert_eq!(sequences(passes), [[1, 2, 3, 7], [4, 5, 6, 8]]);
}
