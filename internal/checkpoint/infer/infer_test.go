package infer

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lexfs/lexfs/internal/checkpoint/npy"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/jobtest"
)

func rough(seed uint64) func([]int) []byte {
	return func(at []int) []byte { return encode("f8", noise(seed, at...)) }
}

func smooth(dtype string) func([]int) []byte {
	return func(at []int) []byte {
		v := 0.0
		for d, x := range at {
			v += math.Sin(float64(x)/float64(7+2*d) + float64(d))
		}
		return encode(dtype, v)
	}
}

func periodic(n int) []bool { return slices.Repeat([]bool{true}, n) }

func record(parts ...[]byte) []byte {
	body := slices.Concat(parts...)
	marker := binary.LittleEndian.AppendUint32(nil, uint32(len(body)))
	return slices.Concat(marker, body, marker)
}

func doubles(n int, value func(i int) float64) (all []byte) {
	for i := range n {
		all = append(all, encode("f8", value(i))...)
	}
	return all
}

func ints(values ...int) (all []byte) {
	for _, v := range values {
		all = binary.LittleEndian.AppendUint32(all, uint32(v))
	}
	return all
}

// expect infers the rule for dir, which must be certain, hold each of the lines, and pass its own test.
func expect(t *testing.T, dir string, hints Hints, lines ...string) string {
	t.Helper()
	report, err := Infer(dir, hints)
	must(t, err)
	missing := slices.DeleteFunc(lines, func(line string) bool { return strings.Contains(report.Text, line) })
	if len(missing)+len(report.Problems) > 0 {
		t.Fatalf("open: %q; missing: %q\n%s", report.Problems, missing, report.Text)
	}
	if again, err := Verify(dir, parse(t, report.Text)); err != nil || len(again.Problems) > 0 {
		t.Errorf("the files contradict their own rule: %v\n%s", err, again.Text)
	}
	return report.Text
}

func TestFilesLikePencils(t *testing.T) {
	for _, grid := range [][]int{{2, 2, 1, 1}, {1, 3, 2, 1}} {
		m := model{global: []int{16, 22, 14, 3}, grid: grid, halo: []int{3, 3, 3, 0}, periodic: periodic(4), value: rough(1)}
		dir := t.TempDir()
		for rank := range m.ranks() {
			from, to := m.box(rank)
			along := func(d int) []byte {
				return doubles(to[d]-from[d], func(i int) float64 { return float64(from[d]+i) * (0.3 + float64(d)) })
			}
			save(t, dir, fmt.Sprintf("proc%d/var.dat", rank), slices.Concat(record(m.block(rank)),
				record(encode("f8", 1.7), along(0), along(1), along(2), doubles(3, func(d int) float64 { return 0.3 + float64(d) }))))
			save(t, dir, fmt.Sprintf("proc%d/dim.dat", rank), []byte("22 28 20\n"))
		}
		rule := expect(t, dir, Hints{}, `blocks = "proc{rank}/var.dat"`, `file = "var.all"`, `rank_order = "fortran"`, "they are text files",
			`global = [16, 22, 14, 3], dtype = "f8", halo = [3, 3, 3, 0], edge = "periodic", record = true`,
			`global = [16], axes = [0], dtype = "f8", halo = [3], edge = "keep"`, "global = [22], axes = [1]", "global = [14], axes = [2]")
		if !bytes.HasPrefix(join(t, dir, rule), m.whole()) {
			t.Errorf("the wrong file from\n%s", rule)
		}
	}
}

func TestFilesLikeDALESs(t *testing.T) {
	field := model{global: []int{13, 10, 6}, grid: []int{2, 2, 1}, halo: []int{2, 2, 0}, periodic: periodic(3), backwards: true, value: smooth("f8")}
	other, skin := field, model{global: []int{13, 10}, grid: []int{2, 2}, halo: []int{1, 1}, periodic: periodic(2), backwards: true, value: rough(2)}
	other.value = rough(3)
	dir := t.TempDir()
	write := func() {
		for rank := range 4 {
			at := field.coords(rank)
			from, to := field.box(rank)
			save(t, dir, fmt.Sprintf("initd000h10mx%03dy%03d.001", at[0], at[1]), slices.Concat(record(ints(to[0]-from[0]-4, to[1]-from[1]-4)),
				record(field.block(rank)), record(other.block(rank)), record(skin.block(rank)),
				record(doubles(6, func(k int) float64 { return 1e5 / float64(k+1) })), record(encode("f8", 101325.1), ints(600000, 0))))
		}
	}
	write()
	rule := expect(t, dir, Hints{}, "x{i:03}y{j:03}.", `value = "local"`, `global = [13, 10, 6], dtype = "f8", halo = [2, 2, 0], edge = "periodic"`,
		`global = [13, 10], axes = [0, 1], dtype = "f8", halo = [1, 1], edge = "periodic"`, "global = [6]")
	if !bytes.HasPrefix(join(t, dir, rule), slices.Concat(field.whole(), other.whole(), skin.whole())) {
		t.Errorf("the wrong file from\n%s", rule)
	}

	// A field that is still zero everywhere is no scalar, although the ranks agree on it.
	other.value = func([]int) []byte { return make([]byte, 8) }
	write()
	if report, err := Infer(dir, Hints{}); err != nil || len(report.Problems) == 0 || strings.Count(report.Text, "global = [13, 10, 6]") != 2 {
		t.Errorf("%v\n%s", err, report.Text)
	}
}

func TestTilesLikeMITgcms(t *testing.T) {
	for _, grid := range [][]int{{3, 2, 1}, {1, 2, 1}} {
		m := model{global: []int{30, 16, 5}, grid: grid, halo: []int{0, 0, 0}, periodic: periodic(3), value: smooth(">f8")}
		dir := t.TempDir()
		for rank := range m.ranks() {
			for _, iteration := range []int{10, 20} {
				name := fmt.Sprintf("pickup.%010d.%03d.%03d", iteration, m.coords(rank)[0]+1, m.coords(rank)[1]+1)
				save(t, dir, name+".data", m.block(rank))
				save(t, dir, name+".meta", []byte(" nDims = [ 2 ];\n"))
			}
		}
		rule := expect(t, dir, Hints{}, `blocks = "pickup.{step:d}.{i:03}.{j:03}.data"`, "first_rank = 1", `dtype = ">f8"`, "global = [30, 16, 5]")
		if !bytes.Equal(join(t, dir, rule), m.whole()) {
			t.Errorf("the wrong file from\n%s", rule)
		}
	}
}

func TestANpyFileForEachRank(t *testing.T) {
	for _, fortran := range []bool{false, true} {
		m := model{global: []int{3, 11, 14}, grid: []int{1, 2, 3}, halo: []int{0, 1, 1}, periodic: []bool{false, true, false}, value: rough(4)}
		dir := t.TempDir()
		header := func(lengths ...int) []byte {
			var shape []int64
			for _, n := range lengths {
				shape = append(shape, int64(n))
			}
			if !fortran {
				slices.Reverse(shape)
			}
			return npy.Header(npy.Type{Kind: 'f', Size: 8}, 8, shape, fortran)
		}
		for rank := range m.ranks() {
			from, to := m.box(rank)
			save(t, dir, fmt.Sprintf("u.%d.npy", rank), append(header(3, to[1]-from[1], to[2]-from[2]), m.block(rank)...))
		}
		rule := expect(t, dir, Hints{}, `header = "npy"`, "\norder = "+map[bool]string{true: `"fortran"`, false: `"c"`}[fortran])
		if !bytes.Equal(join(t, dir, rule), append(header(3, 11, 16), m.whole()...)) {
			t.Errorf("the wrong file from\n%s", rule)
		}
	}
}

func TestHeadersRecordsAndHints(t *testing.T) {
	m := model{global: []int{12, 18}, grid: []int{2, 3}, halo: []int{1, 1}, periodic: periodic(2), value: rough(5)}
	for name, c := range map[string]struct {
		file  func(rank int) []byte
		hints Hints
		want  []string
	}{
		"a header and a trailer": {file: func(rank int) []byte { return slices.Concat(ints(rank, 6, 6), m.block(rank), encode("f8", 0.1)) },
			want: []string{`value = "rank"`, `value = "local"`, "global = [12, 18]"}},
		"subrecords": {file: func(rank int) []byte {
			b := m.block(rank)
			return slices.Concat(ints(-301), b[:301], ints(301, 211), b[301:], ints(-211))
		}, want: []string{"records = 1", "subrecord = 301"}},
		"C's order": {m.block, Hints{Global: []int64{18, 12}, Grid: []int64{3, 2}, Dtype: "float64"}, []string{"\norder = \"c\"", `rank_order = "c"`, "global = [18, 12]"}},
		"a grid":    {m.block, Hints{Grid: []int64{2, 3, 1}}, []string{"grid = [2, 3, 1]", "global = [12, 18, 1]"}},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			for rank := range 6 {
				save(t, dir, fmt.Sprint("ckpt.1.", rank), c.file(rank))
				save(t, dir, fmt.Sprint("ckpt.2.", rank), c.file(rank))
			}
			if rule := expect(t, dir, c.hints, append(c.want, `"ckpt.{step:d}.{rank}"`)...); !bytes.HasPrefix(join(t, dir, rule), m.whole()) {
				t.Errorf("the wrong file from\n%s", rule)
			}
		})
	}
}

func TestWhatTheFilesLeaveOpen(t *testing.T) {
	m := model{global: []int{8, 8}, grid: []int{2, 2}, halo: []int{0, 0}, periodic: periodic(2), value: rough(6)}
	dir := t.TempDir()
	if _, err := Infer(dir, Hints{}); exit.Code(err) != exit.Data {
		t.Errorf("an empty directory: %v", err)
	}
	for rank := range 4 {
		save(t, dir, fmt.Sprint("u.", rank), m.block(rank))
	}
	for _, hints := range []Hints{{}, {Global: []int64{8, 8}, Grid: []int64{2, 2}}, {Grid: []int64{3}}} {
		report, err := Infer(dir, hints)
		if err != nil || len(report.Problems) == 0 || !strings.Contains(report.Text, "# OPEN") || len(join(t, dir, report.Text)) != 512 {
			t.Errorf("%v: %v\n%s", hints, err, report.Text)
		}
	}
	for _, hints := range []Hints{{Dtype: "double trouble"}, {Global: []int64{8}, Grid: []int64{2, 2}}} {
		if _, err := Infer(dir, hints); exit.Code(err) != exit.Usage {
			t.Errorf("%v: %v", hints, err)
		}
	}
}

func TestWrongRulesAreContradicted(t *testing.T) {
	const rule = `[[array]]
blocks = "u.{rank}"
file = "u"
global = [24, 24]
grid = [2, 3]
element = 8
order = "fortran"
rank_order = "fortran"
`
	const halo = "halo = [1, 1]\nedge = [\"periodic\", \"keep\"]\n"
	for _, ghosts := range []bool{false, true} {
		m, text := model{global: []int{24, 24}, grid: []int{2, 3}, halo: []int{0, 0}, periodic: []bool{true, false}, value: smooth("f8")}, rule
		if ghosts {
			m.halo, m.value, text = []int{1, 1}, rough(7), rule+halo
		}
		dir := t.TempDir()
		for rank := range 6 {
			save(t, dir, fmt.Sprint("u.", rank), m.block(rank))
		}
		for _, change := range [][2]string{
			{"", ""}, {`rank_order = "fortran"`, `rank_order = "c"`}, {"\norder = \"fortran\"", "\norder = \"c\""}, {"[2, 3]", "[3, 2]"}, {"[2, 3]", "[2, 2]"},
			{"[2, 3]", "[4, 3]"}, {"element = 8", "element = 4"}, {"[24, 24]", "[12, 48]"}, {"u.{rank}", "v.{rank}"}, {`"keep"`, `"periodic"`},
		} {
			changed := strings.Replace(text, change[0], change[1], 1)
			if report, err := Verify(dir, parse(t, changed)); err != nil || len(report.Problems) > 0 != (changed != text) {
				t.Errorf("ghosts %t, with %q: %v\n%s", ghosts, change[1], err, report.Text)
			}
		}
	}
}

func TestLargeFilesAreSampled(t *testing.T) {
	const size = 1 << 30 // nearly all a hole
	dir, common := t.TempDir(), doubles(2048, func(i int) float64 { return noise(8, i) })
	for rank, at := range []int64{size - int64(len(common)), 0} {
		f, err := os.Create(filepath.Join(dir, fmt.Sprint("u.", rank)))
		must(t, err)
		_, err = f.WriteAt(common, at)
		must(t, errors.Join(err, f.Truncate(size), f.Close()))
	}
	report, err := Infer(dir, Hints{Dtype: "f8"})
	if err != nil || !strings.Contains(report.Text, "neighbours have 2 layers in common") || report.read > size/16 {
		t.Errorf("%v, after reading %d bytes:\n%s", err, report.read, report.Text)
	}
}

func FuzzInfer(f *testing.F) {
	f.Add(record(ints(1, 2, 3), ints(4)), record(ints(3, 4, 5, 6)))
	f.Add(ints(-4, 1, 4, 4, 2, -4), slices.Concat(record(ints(1)), record(ints(2))))
	saved := append(npy.Header(npy.Type{Kind: 'i', Size: 4}, 4, []int64{2, 2}, false), ints(1, 2, 3, 4)...)
	f.Add(saved, saved)
	f.Fuzz(func(t *testing.T, a, b []byte) {
		dir := t.TempDir()
		save(t, dir, "u.0", a)
		save(t, dir, "u.1", b)
		if report, err := Infer(dir, Hints{}); err == nil && len(report.Problems) == 0 {
			join(t, dir, report.Text)
		}
	})
}

func TestTheCommandsExitStatus(t *testing.T) {
	m := model{global: []int{8, 8}, grid: []int{2, 2}, halo: []int{1, 1}, periodic: periodic(2), value: rough(9)}
	dir, rules := t.TempDir(), t.TempDir()
	for rank := range 4 {
		save(t, dir, fmt.Sprint("u.", rank), m.block(rank))
	}
	rule := jobtest.Lexfs(t, "infer", dir).Stdout
	save(t, rules, "right", []byte(rule))
	save(t, rules, "wrong", []byte(strings.Replace(rule, `rank_order = "fortran"`, `rank_order = "c"`, 1)))
	for flags, want := range map[string]int{
		"--global 8x8 --grid 2,2 --dtype f8": 0, "--global 9.8": 1, "--dtype real": 2,
		"--rules " + rules + "/right": 0, "--rules " + rules + "/wrong": 1, "--rules " + rules + "/right --grid 2.2": 2,
	} {
		if got := jobtest.Lexfs(t, append([]string{"infer", dir}, strings.Fields(flags)...)...); got.Code != want || want < 2 && got.Stdout == "" {
			t.Errorf("%s: status %d, want %d\n%s", flags, got.Code, want, got.Stdout)
		}
	}
}
