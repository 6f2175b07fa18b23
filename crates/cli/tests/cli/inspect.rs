//! `bloomery inspect`.
