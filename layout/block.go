package layout

import (
	"errors"
	"fmt"
)

// Box returns the view of one block of an array whose first dimension is fastest. For C order, reverse
// the dimensions.
func Box(global, start, count []int64, element int64) (*View, error) {
	if len(start) != len(global) || len(count) != len(global) {
		return nil, errors.New("the block and the array differ in their number of dimensions")
	}
	v, err := Run(0, element)
	if err != nil {
		return nil, err
	}
	step, off := element, int64(0)
	for d, n := range global {
		if start[d] < 0 || count[d] < 0 || n < count[d] || start[d] > n-count[d] {
			return nil, fmt.Errorf("dimension %d: %d sites from %d do not fit in %d", d+1, count[d], start[d], n)
		}
		next, ok := mulAdd(step, n, 0)
		if !ok {
			return nil, fmt.Errorf("the array's %w", errOverflow)
		}
		if v, err = Repeat(v, count[d], step); err != nil {
			return nil, err
		}
		step, off = next, off+start[d]*step
	}
	return Shift(v, off)
}

// Split returns part i of n sites cut into nearly equal parts. The first parts get one more site each.
func Split(n, parts, i int64) (start, count int64) {
	count, extra := n/parts, n%parts
	start = i*count + min(i, extra)
	if i < extra {
		count++
	}
	return start, count
}
