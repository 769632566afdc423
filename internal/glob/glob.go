// Package glob refuses the globs that are malformed, or that would take too long to match.
package glob

import (
	"fmt"

	"github.com/bmatcuk/doublestar/v4"
)

const (
	maxLength = 4096
	maxBraces = 32
	maxCost   = 1 << 20
)

// Check says why a glob cannot be used. Otherwise it returns a bound on the work of matching one byte of
// a name: the glob's length, for each way to choose among the alternatives in its braces.
func Check(glob string) (cost int, err error) {
	if len(glob) > maxLength {
		return 0, fmt.Errorf("the glob %.40q... is longer than the limit of %d bytes", glob, maxLength)
	}
	if !doublestar.ValidatePattern(glob) {
		return 0, fmt.Errorf("%q is not a glob", glob)
	}
	cost, braces := len(glob), 0
	var alternatives []int // of each pair of braces that is open
	for i := 0; i < len(glob) && cost <= maxCost; i++ {
		switch last := len(alternatives) - 1; {
		case glob[i] == '\\':
			i++
		case glob[i] == '{':
			alternatives, braces = append(alternatives, 1), braces+1
		case glob[i] == ',' && last >= 0:
			alternatives[last]++
		case glob[i] == '}' && last >= 0:
			cost, alternatives = cost*alternatives[last], alternatives[:last]
		}
	}
	if braces > maxBraces || cost > maxCost {
		return 0, fmt.Errorf("the glob %.40q has too many alternatives: the limits are %d pairs of braces, and %d bytes with every choice written out", glob, maxBraces, maxCost)
	}
	return cost, nil
}
