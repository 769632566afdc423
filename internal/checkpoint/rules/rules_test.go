package rules

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/lexfs/lexfs/internal/exit"
)

const sample = `[[array]]
blocks = "ckpt.{step}.{rank}"
file = "ckpt.{step}.lat"
global = [8, 6, 4]
grid = [2, 3, 1]
element = 576
order = "fortran"
rank_order = "c"
`

func environment(name string) (string, bool) {
	value, ok := map[string]string{"GRID": "2x3x1", "NX": "8", "STEM": "ckpt"}[name]
	return value, ok
}

// with returns the sample with each line in place of the one that has its key. A bare key is left out.
func with(lines ...string) string {
	all := strings.Split(sample, "\n")
	for _, line := range lines {
		key, _, set := strings.Cut(line, " =")
		all = slices.DeleteFunc(all, func(old string) bool { return strings.HasPrefix(old, key+" =") })
		if set {
			all = append(all, line)
		}
	}
	return strings.Join(all, "\n") + "\n"
}

func mustParse(t *testing.T, text string) *Rules {
	t.Helper()
	r, err := Parse([]byte(text), environment)
	if err != nil {
		t.Fatalf("%v, in\n%s", err, text)
	}
	return r
}

func TestOtherSpellingsMeanTheSame(t *testing.T) {
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(sample)
	if err != nil {
		t.Fatal(err)
	}
	want := mustParse(t, sample).Digest()
	for _, text := range []string{
		strings.ReplaceAll(sample, "\n", "\r\n"), "\ufeff" + sample, wide, strings.TrimSpace(sample),
		strings.ReplaceAll(sample, "\n", "\r"), strings.ReplaceAll(sample, " ", "\u00a0"),
		with(`order = "Fortran"`), with(`order = "F"`), with(`rank_order = " C "`),
		with(`global = "8.6.4"`), with(`global = "8x6x4"`), with(`global = "8, 6, 4"`), with(`global = ["${NX}", "6", 4]`),
		with(`grid = "${GRID}"`), with(`element = "576"`), with(`blocks = "./${STEM}.{step}.{rank}"`), with(`halo = [0, 0, 0]`),
	} {
		if mustParse(t, text).Digest() != want {
			t.Errorf("this means something else:\n%s", text)
		}
	}
	for _, text := range []string{with(`grid = [1, 3, 2]`), with(`swap = 8`), with(`first_rank = 1`), `passthrough = "*.log"` + "\n" + sample} {
		if mustParse(t, text).Digest() == want {
			t.Errorf("this has the sample's digest:\n%s", text)
		}
	}
}

// withParts returns the sample with a list of parts, which begins with its array u.
func withParts(parts string, lines ...string) string {
	return with(append([]string{"global", "element", `part = [{name = "u", global = [8, 6, 4], dtype = "f8"}, ` + parts + "]"}, lines...)...)
}

func TestPartsTakeTheRulesDefaults(t *testing.T) {
	got := withParts(`{global = [4, 8], axes = [2, 0], halo = [0, 1]}`, `dtype = "i8"`, `swap = 8`, `cuts = [[5, 3], [], []]`, `edge = ["keep", "keep", "periodic"]`)
	want := with("global", "element", `part = [
		{name = "u", global = [8, 6, 4], dtype = "f8", swap = 8, cuts = [[5, 3], [], []], edge = ["keep", "keep", "periodic"]},
		{name = "part2", global = [4, 8], axes = [2, 0], halo = [0, [1, 1]], dtype = "int64", swap = 8, cuts = [[], [5, 3]], edge = ["periodic", "keep"]}]`)
	if mustParse(t, got).Digest() != mustParse(t, want).Digest() {
		t.Errorf("these differ:\n%s\n%s", got, want)
	}
}

func TestOnlyNewKeysNeedVersion2(t *testing.T) {
	for text, want := range map[string]int{
		with(`halo = [1, 1, 0]`, `edge = "keep"`, `records = 4`, `prefix = 12`, `swap = 8`): 1, with(`dtype = "c16"`): 2, withParts(""): 2,
	} {
		encoded, err := mustParse(t, text).Arrays[0].Outline().Encode()
		if err != nil || !strings.Contains(string(encoded), fmt.Sprint(`"version": `, want)) {
			t.Errorf("got %s, %v; want version %d for\n%s", encoded, err, want, text)
		}
	}
}

var mistakes = []struct{ text, key, cause string }{
	{with(`elements = 8`), `"elements"`, "unknown key"},
	{"arrays = 1\n", `"arrays"`, "unknown key"},
	{strings.Replace(sample, "[[array]]", "[array]", 1), "array", "double brackets"},
	{sample + `passthrough = ["*.log"]`, "passthrough", "before the first"},
	{with(`order = fortran`), "line 9", "order = fortran"},
	{with("order"), "order", "no default"},
	{with("rank_order"), "rank_order", "no default"},
	{with("element"), "element", "missing"},
	{with(`order = "row"`), "order", "one of"},
	{with(`grid = [9, 1, 1]`), "grid", "larger than the array"},
	{with(`grid = [2, 3]`), "grid", "2 dimensions"},
	{with(`grid = [0, 3, 1]`), "grid", "at least 1"},
	{with(`grid = 2.3`), "grid", "in quotes"},
	{with(`grid = "${UNSET}"`), "grid", "${UNSET} is not set"},
	{with(`global = [4294967296, 4294967296, 4]`), "global", "overflows"},
	{with(`global = "99999999999999999999.6.4"`), "global", "overflows"},
	{with(`global = "1.1.1.1.1.1.1.1.1.1.1.1.1"`), "global", "1 to 12"},
	{with(`element = 9223372036854775807`), "element", "overflows"},
	{with(`offset = 9223372036854775807`), "offset", "overflows"},
	{with(`offset = -1`), "offset", "negative"},
	{with(`cuts = [[4, 3], [], []]`), "cuts", "add up to 7"},
	{with(`cuts = [[8, 0], [], []]`), "cuts", "at least 1"},
	{with(`cuts = [[4, 4]]`), "cuts", "1 lists"},
	{with(`halo = [1, 1, 0]`), "edge", "no default"},
	{with(`halo = [1, 1]`, `edge = "keep"`), "halo", "2 entries"},
	{with(`halo = [1, 1, 0]`, `edge = "mirror"`), "edge", "one of"},
	{with(`swap = 3`), "swap", "2, 4 or 8"},
	{with(`swap = 8`, `element = 12`), "swap", "do not divide"},
	{with(`records = 7`), "records", "equal records"},
	{with(`prefix = "1MiB"`), "prefix", "from 0 to"},
	{with(`first_rank = 2`), "first_rank", "0 or 1"},
	{with(`blocks = "../ckpt.{step}.{rank}"`), "blocks", "relative to the mount"},
	{with(`file = "/tmp/ckpt.{step}.lat"`), "file", "relative to the mount"},
	{with(`blocks = "ckpt.{step}.{rank"`), "blocks", "brace"},
	{with(`blocks = "ckpt.{step}.{i}"`), "blocks", "dimension 2"},
	{with(`blocks = "ckpt.{step}.{i}{j}"`), "blocks", "nothing separates"},
	{with(`file = "ckpt.lat"`), "file", "lacks {step}"},
	{with(`file = "ckpt.{step}.{rank}.lat"`), "file", "cannot hold {rank}"},
	{with(`file = "ckpt.{step}"`), "blocks", "overlaps file"},
	{sample + with(`blocks = "{name}.5.{rank}"`, `file = "{name}.out"`), "blocks", "overlaps"},
	{sample + with(`blocks = "other.{step}.{rank}"`), "file", "overlaps"},
	{sample + with(`blocks = "last.{rank}"`, `file = "ckpt.final.lat"`), "file", `both match "ckpt.final.lat"`},
	{with(`blocks = "d{step:d}{rank}"`), "blocks", "nothing separates"},
	{with(`blocks = "d{step}{rank:1}"`, `grid = [4, 3, 1]`), "blocks", "runs to 11"},
	{with(`dtype = "double"`), "dtype", "not a numpy type"},
	{with(`dtype = "c16"`, `element = 24`), "element", "whole number"},
	{with(`dtype = "c8"`, `swap = 8`), "swap", "have 4 bytes"},
	{with(`header = "npy"`), "header", "give dtype"},
	{with(`halo = [[1, 2, 3], 0, 0]`), "halo", "not a pair"},
	{withParts("", `prefix = 4`), "prefix", "beside part"},
	{withParts("", `part = [{private = 4}]`), "part", "none is stored"},
	{withParts(`3`), `"part2"`, "element"},
	{withParts(`{name = "u", dtype = "f8"}`), "name", "another part"},
	{withParts(`{name = "t", type = "f8"}`), `"t"`, "unknown key"},
	{withParts(`{global = [8, 8], axes = [0, 0], dtype = "f8"}`), "axes", "twice"},
	{withParts(`{global = [8], axes = [3], dtype = "f8"}`), "axes", "no dimension"},
	{withParts(`{global = [2], axes = [1], dtype = "f8"}`), "grid", "larger than the array"},
	{withParts(`{global = [9], dtype = "f8"}`, `cuts = [[5, 3], [], []]`), `"part2": cuts`, "add up to 8"},
	{withParts(`{value = "local", of = "v", dtype = "i4"}`), "of", "must name"},
	{withParts(`{value = "grid", dtype = "f4"}`), "dtype", "integer"},
	{withParts(`{value = "rank", axes = [1], dtype = "i4"}`), "axes", "choose among"},
	{withParts(`{name = "v", global = [300], dtype = "f8"}, {value = "local", of = "v", dtype = "i1"}`), "dtype", "cannot hold 150"},
	{withParts(`{private = "200K"}, {private = "200K"}`), "private", "in all"},
	{`passthrough = ["ckpt.*"]` + "\n" + sample, "blocks", "overlaps passthrough"},
	{`passthrough = ["[a"]`, "passthrough", "glob"},
}

func TestMistakesNameTheKeyAndTheCause(t *testing.T) {
	for _, m := range mistakes {
		_, err := Parse([]byte(m.text), environment)
		if err == nil || exit.Code(err) != exit.Usage || !strings.Contains(err.Error(), m.key) || !strings.Contains(err.Error(), m.cause) {
			t.Errorf("want %s and %q, got %v, for\n%s", m.key, m.cause, err, m.text)
		}
	}
}

func TestNames(t *testing.T) {
	r := mustParse(t, `passthrough = ["*.log", "lib/**/*.so"]`+"\n"+sample+
		with(`blocks = "run{n}/p{i}_{j}/u"`, `file = "out/u{n}.bin"`, `first_rank = 1`)+
		with(`blocks = "all.{step}"`, `file = "all.{step}.lat"`))
	for path, want := range map[string]string{
		"ckpt.10.5":                   "ckpt.10.lat 5",
		"ckpt.a.b.0005":               "ckpt.a.b.lat 5",
		"ckpt.\xff.1":                 "ckpt.\xff.lat 1",
		"ckpt.10.6":                   "outside",
		"ckpt.1.99999999999999999999": "outside",
		"run3/p2_1/u":                 "out/u3.bin 3",
		"run3/p0_1/u":                 "outside",
		"all.7":                       "all.7.lat 0",
		"all.7.lat":                   "",
		"all.7.lat.json":              "",
		"ckpt.10.5.tmp":               "",
		"ckpt.10.-1":                  "",
		"dir/ckpt.10.5":               "",
		"ckpt.a/b.5":                  "",
	} {
		got := ""
		if n, ok := r.Match(path); ok && n.Err != nil {
			got = "outside"
		} else if ok {
			got = fmt.Sprint(n.File, " ", n.Rank)
			if back := n.Block(n.Rank, n.Digits); back != path {
				t.Errorf("%q is named %q in a listing", path, back)
			}
		}
		if got != want {
			t.Errorf("%q is %q, want %q", path, got, want)
		}
	}
	for path, want := range map[string]bool{"a.log": true, "deep/a.log": true, "lib/x/y.so": true, "y.so": false, "all.7.log": false} {
		if r.Passthrough(path) != want {
			t.Errorf("Passthrough(%q) is not %t", path, want)
		}
	}
}

func TestNoTwoCheckpointsShareAFile(t *testing.T) {
	for _, c := range []struct {
		patterns []string // blocks and file of each rule
		names    map[string]string
	}{
		{[]string{"d{step}{rank:04}", "d{step}.lat"}, map[string]string{"d100003": "d10.lat 3", "d1000003": "d100.lat 3"}},
		{[]string{"d{rank:02}{step}", "g{step}.lat"}, map[string]string{"d0310": "g10.lat 3"}},
		{[]string{"d{step:03}{rank}", "g{step}.lat"}, map[string]string{"d0103": "g010.lat 3"}},
		{[]string{"{field}{rank}", "{field}.lat"}, map[string]string{"rho05": "rho.lat 5", "103": "ambiguous"}},
		{[]string{"{rank}{end}", "all{end}"}, map[string]string{"05.u": "all.u 5", "010": "ambiguous"}},
		{[]string{"d{step}00{rank}", "g{step}"}, map[string]string{"d5003": "g5 3", "d10003": "ambiguous"}},
		{[]string{"{a}_{rank}_{b}", "{a}/{b}"}, map[string]string{"x_1_y": "x/y 1", "x_1_2024_y": "x/2024_y 1", "x_1_2_y": "ambiguous"}},
		{[]string{"{a}.{b}.{rank}", "{a}.{b}.lat"}, map[string]string{"x.y.z.1": "x.y.z.lat 1"}},
		{[]string{"{a}-{b}.{rank}", "{a}{b}.lat"}, map[string]string{"1-23.0": "123.lat 0", "12-3.0": "other blocks"}},
		{[]string{"{a}-{b:d}.{rank}", "{a}{b}.lat"}, map[string]string{"rho-10.0": "rho10.lat 0", "rho-x.0": "no block"}},
		{[]string{"b{step}.{rank}", "g{step}"}, map[string]string{"b1.json.0": "description"}},
		{[]string{"u{step}.{rank}", "g.{step}.lat", "r{step}.{rank}", "g.{step}.rng.lat"},
			map[string]string{"u1.0": "g.1.lat 0", "r1.0": "g.1.rng.lat 0", "u1.rng.0": "other blocks"}},
		{[]string{"u{step:d}.{rank}", "g.{step}.lat", "last.{rank}", "g.final.lat"}, map[string]string{"ufinal.0": "no block", "last.1": "g.final.lat 1"}},
		{[]string{"pickup.{iter:d}.{i}.{j}.data", "pickup.{iter}.data"},
			map[string]string{"pickup.0072.001.002.data": "pickup.0072.data 5", "pickup.0072.data": "no block", "pickup.ckptA.001.002.data": "no block"}},
	} {
		var text string
		for rule := range slices.Chunk(c.patterns, 2) {
			text += with(fmt.Sprintf("blocks = %q", rule[0]), fmt.Sprintf("file = %q", rule[1]))
		}
		r := mustParse(t, text)
		for path, want := range c.names {
			n, ok := r.Match(path)
			got := fmt.Sprint(n.File, " ", n.Rank)
			if !ok {
				got = "no block"
			} else if n.Err != nil {
				got = n.Err.Error()
			}
			if got != want && (n.Err == nil || !strings.Contains(got, want)) {
				t.Errorf("by %q, %s is %q, want %q", c.patterns, path, got, want)
			}
		}
	}
}

func TestFileDirs(t *testing.T) {
	r := mustParse(t, with(`blocks = "s{step}/b.{rank}"`, `file = "out/{step}/a.lat"`)+with(`blocks = "c.{step}.{rank}"`, `file = "t{step}/c.lat"`))
	list := func(string) []string { return []string{"t1", "t2", "other"} }
	for dir, want := range map[string][]string{"s5": {"out/5"}, ".": {"t1", "t2"}, "other": nil, "s5/deeper": nil} {
		if got := r.FileDirs(dir, list); !slices.Equal(got, want) {
			t.Errorf("the files of blocks in %s are in %v, want %v", dir, got, want)
		}
	}
}

// Whatever is accepted must give blocks that can be addressed.
func FuzzParse(f *testing.F) {
	f.Add(sample)
	f.Add(with(`halo = [1, 2, 0]`, `edge = ["keep", "periodic", "keep"]`, `cuts = [[5, 3], [], []]`, `swap = 8`, `records = 4`, `prefix = 12`, `offset = "1K"`))
	for _, m := range mistakes {
		f.Add(m.text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		r, err := Parse([]byte(text), environment)
		if err != nil {
			if exit.Code(err) != exit.Usage {
				t.Fatalf("%v is not a usage error", err)
			}
			return
		}
		for _, a := range r.Arrays {
			for _, rank := range []int64{0, a.Ranks() - 1} {
				if b, err := a.Block(rank); err != nil || b.Size() < 1 || b.Size() != a.BlockSize(rank) {
					t.Fatalf("rank %d has no sound block: %v", rank, err)
				}
			}
			if n, ok := r.Match(a.Blocks.sample()); ok && n.Array != a {
				t.Fatalf("%s belongs to another rule", a.Blocks.sample())
			}
		}
	})
}
