package settings

import (
	"fmt"
	"slices"
)

// Choose sets target to value if that is one of choices. It serves as an enum's UnmarshalText.
func Choose[T ~string](target *T, value []byte, choices ...T) error {
	if !slices.Contains(choices, T(value)) {
		return fmt.Errorf("%q is not one of %v", value, choices)
	}
	*target = T(value)
	return nil
}
