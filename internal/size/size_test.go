package size

import (
	"math"
	"strings"
	"testing"
)

func TestParse(t *testing.T) {
	for text, want := range map[string]int64{
		"0": 0, "4096": 4096, "576B": 576, "64M": 64 << 20, "64m": 64 << 20, "64MiB": 64 << 20, "64Mi": 64 << 20,
		" 64 mib\r\n": 64 << 20, "64MB": 64e6, "1.5GB": 15e8, "1.5G": 3 << 29, ".5k": 512, "2.K": 2048, "010": 10,
		"1T": 1 << 40, "9223372036854775807": math.MaxInt64,
	} {
		if got, err := Parse(text); got != want || err != nil {
			t.Errorf("Parse(%q) = %d, %v; want %d", text, got, err, want)
		}
	}
	for text, want := range map[string]string{
		"": "not a size", "-1M": "not a size", "M": "not a size", "1,5G": "not a size", "1e3": "not a size", "4X": "not a size",
		"1.5": "add a unit", "8E": "too large", "9223372036854775808": "too large",
	} {
		if _, err := Parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Parse(%q): %v; want %q", text, err, want)
		}
	}
}

func TestFormat(t *testing.T) {
	for n, want := range map[int64]string{
		0: "0 B", 576: "576 B", 4608: "4.5 KiB", 1<<20 - 1: "1 MiB", 4 << 20: "4 MiB", -2048: "-2 KiB", math.MaxInt64: "8 EiB",
	} {
		if got := Format(n); got != want {
			t.Errorf("Format(%d) = %q, want %q", n, got, want)
		}
	}
}

func FuzzFlagSurvivesPrinting(f *testing.F) {
	for _, seed := range []string{"0", "4097", "64M", "1.5GB", "7EiB"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var first, second Flag
		if first.Set(text) != nil {
			return
		}
		if err := second.Set(first.String()); err != nil || second != first || first < 0 {
			t.Errorf("%q is %d, printed as %q, which is %d, %v", text, first, first.String(), second, err)
		}
	})
}
