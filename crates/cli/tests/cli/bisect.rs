//! `bloomery bisect`.
