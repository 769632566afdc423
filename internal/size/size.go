// Package size reads and writes byte counts as people type them.
package size

import (
	"fmt"
	"math/big"
	"regexp"
	"strconv"
	"strings"
)

var typed = regexp.MustCompile(`^(\d+\.?\d*|\.\d+)\s*(?:([kmgtpe])(ib?|b)?|b|bytes?)?$`)

// Parse reads a size such as 4096, 64M, 64MiB or 1.5GB, in any case. A bare
// K, M or G is binary, as in lfs and Slurm; KB, MB and GB are decimal.
func Parse(text string) (int64, error) {
	m := typed.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text)))
	if m == nil {
		return 0, fmt.Errorf("%q is not a size: write it like 4096, 64M, 64MiB or 1.5GB", text)
	}
	// Exact arithmetic: a float64 would round sizes above 2^53.
	n, _ := new(big.Rat).SetString(m[1])
	if m[2] == "" && !n.IsInt() {
		return 0, fmt.Errorf("%q is not a whole number of bytes: add a unit, as in 1.5G", text)
	}
	if m[2] != "" {
		base := big.NewRat(1024, 1)
		if m[3] == "b" {
			base = big.NewRat(1000, 1)
		}
		for range strings.Index("kmgtpe", m[2]) + 1 {
			n.Mul(n, base)
		}
	}
	whole := new(big.Int).Quo(n.Num(), n.Denom())
	if !whole.IsInt64() {
		return 0, fmt.Errorf("%q is too large: sizes are below 8EiB", text)
	}
	return whole.Int64(), nil
}

var units = []string{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"}

// Format rounds n for people to read: "576 B", "4.5 KiB", "4 MiB".
func Format(n int64) string {
	value, unit := float64(n), 0
	for value >= 1023.95 || value <= -1023.95 {
		value /= 1024
		unit++
	}
	return strings.TrimSuffix(strconv.FormatFloat(value, 'f', 1, 64), ".0") + " " + units[unit]
}

// Flag is a size on a command line. It implements pflag.Value.
type Flag int64

// Set parses text as Parse does.
func (f *Flag) Set(text string) error {
	n, err := Parse(text)
	if err == nil {
		*f = Flag(n)
	}
	return err
}

// String is exact, unlike Format, so that the flag can be passed on to a daemon.
func (f *Flag) String() string {
	n, unit := int64(*f), 0
	for n != 0 && n%1024 == 0 {
		n /= 1024
		unit++
	}
	if unit == 0 {
		return strconv.FormatInt(n, 10)
	}
	return strconv.FormatInt(n, 10) + units[unit]
}

// Type names the value in help texts.
func (*Flag) Type() string { return "size" }
