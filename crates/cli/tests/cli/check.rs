//! `bloomery check`.
