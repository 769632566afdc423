package infer

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/lexfs/lexfs/internal/checkpoint/convert"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
)

// A model is an array cut into blocks in the slow, obvious way. Its first dimension is the fastest.
type model struct {
	global, grid, halo []int
	periodic           []bool
	backwards          bool // the ranks run through the last dimension first
	dirtyCorners       bool
	value              func(at []int) []byte // of a site, which may lie in a kept halo
}

// each visits the points of a box, the first dimension fastest.
func each(from, to []int, visit func(at []int)) {
	for at := slices.Clone(from); ; {
		visit(slices.Clone(at))
		d := 0
		for ; d < len(at); d++ {
			if at[d]++; at[d] < to[d] {
				break
			}
			at[d] = from[d]
		}
		if d == len(at) {
			return
		}
	}
}

func (m model) ranks() int {
	n := 1
	for _, count := range m.grid {
		n *= count
	}
	return n
}

func (m model) coords(rank int) []int {
	coords := make([]int, len(m.grid))
	for i := range coords {
		d := i
		if m.backwards {
			d = len(coords) - 1 - i
		}
		coords[d], rank = rank%m.grid[d], rank/m.grid[d]
	}
	return coords
}

// box is a rank's sites with its halo.
func (m model) box(rank int) (from, to []int) {
	for d, c := range m.coords(rank) {
		start := func(c int) int { return c*(m.global[d]/m.grid[d]) + min(c, m.global[d]%m.grid[d]) }
		from, to = append(from, start(c)-m.halo[d]), append(to, start(c+1)+m.halo[d])
	}
	return from, to
}

func (m model) block(rank int) (block []byte) {
	from, to := m.box(rank)
	each(from, to, func(at []int) {
		ghosts, kept := 0, false
		for d := range at {
			if at[d] < from[d]+m.halo[d] || at[d] >= to[d]-m.halo[d] {
				ghosts++
			}
			if m.periodic[d] {
				at[d] = (at[d] + m.global[d]) % m.global[d]
			}
			kept = kept || at[d] < 0 || at[d] >= m.global[d]
		}
		site := m.value(at)
		if m.dirtyCorners && ghosts > 1 && !kept {
			clear(site)
		}
		block = append(block, site...)
	})
	return block
}

func (m model) whole() (file []byte) {
	from, to := make([]int, len(m.global)), slices.Clone(m.global)
	for d := range from {
		if !m.periodic[d] {
			from[d], to[d] = -m.halo[d], to[d]+m.halo[d]
		}
	}
	each(from, to, func(at []int) { file = append(file, m.value(at)...) })
	return file
}

// noise is between 0 and 1, and the same for the same place.
func noise(seed uint64, at ...int) float64 {
	for _, x := range at {
		seed = (seed+uint64(x))*0xD6E8FEB86659FD93 + 1
		seed ^= seed >> 32
	}
	return rand.New(rand.NewPCG(seed, 1)).Float64()
}

func encode(dtype string, v float64) []byte {
	switch dtype {
	case "f4":
		return binary.LittleEndian.AppendUint32(nil, math.Float32bits(float32(v)))
	case ">f8":
		return binary.BigEndian.AppendUint64(nil, math.Float64bits(v))
	case "i4":
		return binary.LittleEndian.AppendUint32(nil, uint32(int32(v*1e4)))
	case "bytes":
		return binary.LittleEndian.AppendUint64(nil, math.Float64bits(v)*0x9E3779B97F4A7C15)[2:]
	}
	return binary.LittleEndian.AppendUint64(nil, math.Float64bits(v))
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// draw makes an array with ghost cells or smooth values. If hard, it may have neither, or values that mislead.
func draw(r *rand.Rand, hard bool) (m model, about string) {
	n, seed := pick(r, 1, 2, 2, 2, 3, 3, 3, 4), r.Uint64()
	width := pick(r, 0, 0, 1, 1, 2, 3)
	for m.ranks() < 2 || m.ranks() > 18 {
		m = model{backwards: r.IntN(2) == 0, dirtyCorners: r.IntN(4) == 0}
		for range n {
			count := pick(r, 1, 1, 2, 2, 3, 4)
			m.grid, m.global = append(m.grid, count), append(m.global, count*(4+r.IntN([]int{60, 16, 7, 2}[n-1]))+pick(r, 0, r.IntN(count)))
			m.halo, m.periodic = append(m.halo, min(width, 5-n)), append(m.periodic, r.IntN(3) > 0)
			if d := len(m.halo) - 1; width > 0 && r.IntN(5) == 0 {
				m.halo[d] = pick(r, min(count-1, 1), 1, 2)
			}
		}
	}
	kind, dtype, words := pick(r, "waves", "waves", "periodic", "blob", "index", "noisy"), pick(r, "f8", "f8", "f4", ">f8", "i4"), pick(r, 1, 1, 1, 2, 3)
	if width > 0 && r.IntN(2) == 0 {
		kind, dtype = "random", pick(r, dtype, dtype, "bytes")
	}
	if hard {
		kind = pick(r, "random", "constant", "profile", "plane", "sum", "spins", "sparse", "rough")
	}
	m.value = func(at []int) (site []byte) {
		for w := range words {
			v, product, radius, index, total := 0.0, 1.0, 0.0, 0.0, 0
			for d, x := range slices.Backward(at) {
				u := (float64(x) + 0.5) / float64(m.global[d])
				v += math.Sin((1+4*noise(seed, d, w))*u + 6*noise(seed, w, d, 1))
				product *= math.Sin(2*math.Pi*u + float64(w))
				radius, index, total = radius+(u-0.5)*(u-0.5), index*float64(m.global[d])+float64(x), total+x
			}
			random := noise(seed, append(at, w)...)
			site = append(site, encode(dtype, map[string]float64{
				"waves": v + 3*float64(w), "periodic": product + 0.1*v, "blob": math.Exp(-6*radius) * float64(w+1), "index": index*float64(words) + float64(w),
				"noisy": v + random/300, "random": random, "constant": 2, "profile": float64(at[n-1] * at[n-1]), "plane": math.Sin(float64(total) / 3),
				"sum": float64(total), "spins": math.Round(random), "sparse": math.Floor(random*1.1) * random, "rough": v + random,
			}[kind])...)
		}
		return site
	}
	return m, fmt.Sprintf("%s %s*%d global %v grid %v halo %v periodic %v backwards %t dirty %t", kind, dtype, words, m.global, m.grid, m.halo, m.periodic, m.backwards, m.dirtyCorners)
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func save(t testing.TB, dir, name string, data []byte) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
	must(t, os.WriteFile(filepath.Join(dir, name), data, 0o644))
}

func parse(t testing.TB, text string) *rules.Rules {
	t.Helper()
	r, err := rules.Parse([]byte(text), os.LookupEnv)
	if err != nil {
		t.Fatalf("%v in\n%s", err, text)
	}
	return r
}

// join converts the files under dir by a rule, and returns the last global file.
func join(t *testing.T, dir, rule string) []byte {
	t.Helper()
	to := t.TempDir()
	results, err := convert.Join(t.Context(), convert.Options{From: dir, To: to, Rules: parse(t, rule)})
	if err != nil {
		t.Fatalf("%v with\n%s", err, rule)
	}
	file, err := os.ReadFile(filepath.Join(to, results[len(results)-1].File))
	must(t, err)
	return file
}
