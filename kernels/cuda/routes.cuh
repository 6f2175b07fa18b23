// What `route` in experts.cu decides. Each choice of an expert by a token gets a row, and an
// expert's rows are consecutive.
#pragma once

struct Choice {
    int expert;
    int row;
    float weight;
};

// Whose a row is.
struct Origin {
    int expert;
    int token;
};

// The rows of one expert that one block of a product takes. A spare batch has none.
struct Batch {
    int expert;
    int first;
    int count;
};
