//! Other engines' dumps.
