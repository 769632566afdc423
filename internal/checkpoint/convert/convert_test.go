package convert

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/model"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/exit"
)

type tree = map[string][]byte

func must(t rapid.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func store(t rapid.TB, dir string, files tree) {
	for name, content := range files {
		must(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		must(t, os.WriteFile(filepath.Join(dir, name), content, 0o644))
	}
}

func load(t rapid.TB, dir string) tree {
	files := tree{}
	err := fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files[name], err = os.ReadFile(filepath.Join(dir, name))
		}
		return err
	})
	if !errors.Is(err, fs.ErrNotExist) {
		must(t, err)
	}
	return files
}

func expect(t rapid.TB, dir string, want tree) {
	t.Helper()
	got := load(t, dir)
	if len(got) != len(want) {
		t.Fatalf("%s holds %q, want %q", dir, slices.Sorted(maps.Keys(got)), slices.Sorted(maps.Keys(want)))
	}
	for name := range want {
		if !bytes.Equal(got[name], want[name]) {
			t.Fatalf("%s is\n%.200x, want\n%.200x", name, got[name], want[name])
		}
	}
}

func options(t rapid.TB, m interface{ Text() string }, from, to string, window int64) Options {
	r, err := rules.Parse([]byte(m.Text()), os.LookupEnv)
	must(t, err)
	return Options{From: from, To: to, Rules: r, window: window}
}

func TestEveryKeyAgreesWithTheModel(t *testing.T) {
	top := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		dir, err := os.MkdirTemp(top, "")
		must(t, err)
		defer os.RemoveAll(dir)
		at := func(name string) string { return filepath.Join(dir, name) }

		m := model.Draw(t)
		m.Digits = rapid.SampledFrom([]int{0, 3}).Draw(t, "digits")
		window := 8 * rapid.Int64Range(1, 200).Draw(t, "window")
		t.Log(m.Text())
		payload, header := m.Payload(1), model.Noise(2, m.Offset)
		equalPrefixes := m.Prefix == 0 || rapid.Bool().Draw(t, "equal prefixes")
		prefix := func(rank int) []byte {
			if equalPrefixes {
				rank = 0
			}
			return model.Noise(uint64(rank), m.Prefix)
		}
		store(t, at("blocks"), m.Blocks(payload, prefix, true))
		store(t, at("blocks"), tree{"g/7.lat": header})

		_, err = Join(t.Context(), options(t, m, at("blocks"), at("joined"), window))
		must(t, err)
		text := load(t, at("joined"))["g/7.lat.json"]
		expect(t, at("joined"), tree{"g/7.lat": slices.Concat(header, payload), "g/7.lat.json": text})
		d, err := description.Parse(text)
		must(t, err)
		if want := model.SciDAC(payload, m.Element); d.Checksum != want {
			t.Fatalf("the checksum is %v, want %v", d.Checksum, want)
		}

		_, err = Split(t.Context(), options(t, m, at("joined"), at("same"), window))
		must(t, err)
		expect(t, at("same"), m.Blocks(payload, prefix, false))

		if equalPrefixes {
			other := m.Divide(t)
			if strings.HasPrefix(m.Naming, "all") {
				other.Digits = 0 // the shared file's name had no number to take a width from
			}
			_, err = Split(t.Context(), options(t, other, at("joined"), at("other"), window))
			must(t, err)
			expect(t, at("other"), other.Blocks(payload, prefix, false))
		}
	})
}

func TestPartsAgreeWithTheModel(t *testing.T) {
	top := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		dir, err := os.MkdirTemp(top, "")
		must(t, err)
		defer os.RemoveAll(dir)
		at := func(name string) string { return filepath.Join(dir, name) }

		m, window := model.DrawParts(t), 8*rapid.Int64Range(1, 200).Draw(t, "window")
		t.Log(m.Text())
		payloads, header, portable := m.Payloads(1), model.Noise(2, m.Offset), rapid.Bool().Draw(t, "equal private bytes")
		private := func(rank int) uint64 {
			if portable {
				return 0
			}
			return uint64(rank)
		}
		store(t, at("blocks"), m.Blocks(payloads, private, true))
		store(t, at("blocks"), tree{"g/7.lat": header})

		_, err = Join(t.Context(), options(t, m, at("blocks"), at("joined"), window))
		must(t, err)
		text := load(t, at("joined"))["g/7.lat.json"]
		expect(t, at("joined"), tree{"g/7.lat": slices.Concat(header, slices.Concat(payloads...)), "g/7.lat.json": text})
		d, err := description.Parse(text)
		must(t, err)
		parts := d.Parts
		for i, p := range m.List {
			if p.Stored() {
				if want := model.SciDAC(payloads[i], p.Element); parts[0].Checksum != want {
					t.Fatalf("the checksum of part %d is %v, want %v", i, parts[0].Checksum, want)
				}
				parts = parts[1:]
			}
		}

		if portable {
			m = m.Divide(t)
		}
		_, err = Split(t.Context(), options(t, m, at("joined"), at("split"), window))
		must(t, err)
		expect(t, at("split"), m.Blocks(payloads, private, false))
	})
}

func noPrefix(int) []byte { return nil }

// Windows of the usual size, shares longer than a piece, and ghost sites far from their window.
func TestLargeArray(t *testing.T) {
	m := model.Plain(4096, []int{20, 12, 10}, 2, 1, 2)
	m.Halo, m.Offset, m.Swap, m.Records, m.Subrecord = []int{1, 0, 1}, 4099, 8, 2, 1<<20+3
	payload, blocks, joined, again := m.Payload(1), t.TempDir(), t.TempDir(), t.TempDir()
	want := m.Blocks(payload, noPrefix, false)
	store(t, blocks, want)

	o := options(t, m, blocks, joined, 0)
	var mu sync.Mutex
	var reports []int64
	o.Progress = func(done, total int64) {
		mu.Lock()
		defer mu.Unlock()
		reports = append(reports, total-done)
	}
	results, err := Join(t.Context(), o)
	must(t, err)
	if len(reports) != 3 || slices.Min(reports) != 0 {
		t.Errorf("progress left %v bytes to go, want three reports down to 0", reports)
	}
	if !bytes.Equal(load(t, joined)["g/7.lat"], append(make([]byte, m.Offset), payload...)) || results[0].Checksum != model.SciDAC(payload, m.Element) {
		t.Fatal("the global file or its checksum differs")
	}
	_, err = Split(t.Context(), options(t, m, joined, again, 0))
	must(t, err)
	expect(t, again, want)
}

func TestMoreBlocksThanDescriptors(t *testing.T) {
	m := model.Plain(8, []int{150, 3}, 150, 1)
	blocks, joined, again := t.TempDir(), t.TempDir(), t.TempDir()
	want := m.Blocks(m.Payload(1), noPrefix, false)
	store(t, blocks, want)

	var limit unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 100, Max: limit.Max}))
	defer func() { must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit)) }()
	_, err := Join(t.Context(), options(t, m, blocks, joined, 1024))
	must(t, err)
	_, err = Split(t.Context(), options(t, m, joined, again, 1024))
	must(t, err)
	expect(t, again, want)
}

func TestFailureLeavesTheOlderOutput(t *testing.T) {
	m := model.Plain(8, []int{8, 64}, 2, 2)
	m.Records, m.Subrecord = 1, 1<<30
	flip := func(name string, off int) func(*Options) {
		return func(o *Options) {
			content := load(t, o.From)[name]
			content[off] ^= 1
			store(t, o.From, tree{name: content})
		}
	}
	midway := func(do func(o *Options)) func(*Options) {
		return func(o *Options) {
			var once sync.Once
			o.Progress = func(int64, int64) { once.Do(func() { do(o) }) }
		}
	}
	grow := func(name string) func(*Options) {
		return func(o *Options) {
			if err := os.Truncate(filepath.Join(o.From, name), 1<<16); err != nil {
				t.Error(err)
			}
		}
	}
	var cancel context.CancelFunc
	for _, c := range []struct {
		split bool
		spoil func(*Options)
		want  string
	}{
		{false, func(o *Options) { must(t, os.Remove(filepath.Join(o.From, "b.7.2"))) }, "b.7.2 (rank 2)"},
		{false, grow("b.7.1"), "b.7.1 has 65536 bytes where the rule gives 1032"},
		{false, func(o *Options) { store(t, o.From, tree{"b.7.4": nil}) }, "rank 4 is outside the grid"},
		{false, func(o *Options) { store(t, o.From, tree{"b.7.01": nil}) }, "are the same block"},
		{false, func(o *Options) { store(t, o.From, tree{"b.8.1": nil}) }, "(rank 0, 2-3)"},
		{false, flip("b.7.3", 1), "rank 3: the record marker at byte 0"},
		{false, flip("b.7.0", 1031), "rank 0: the record marker at byte 1028"},
		{false, midway(grow("b.7.0")), "changed while it was being read"},
		{false, midway(func(*Options) { cancel() }), "canceled"},
		{true, flip("g/7.lat", 100), "it is corrupt: its checksum"},
		{true, flip("g/7.lat.json", 0), "damaged description"},
		{true, grow("g/7.lat"), "it is corrupt: it has 65536 bytes"},
		{true, midway(grow("g/7.lat")), "changed while it was being read"},
		{true, midway(func(*Options) { cancel() }), "canceled"},
	} {
		blocks, joined := t.TempDir(), t.TempDir()
		store(t, blocks, m.Blocks(m.Payload(1), noPrefix, false))
		_, err := Join(t.Context(), options(t, m, blocks, joined, 0))
		must(t, err)
		store(t, blocks, m.Blocks(m.Payload(2), noPrefix, false))

		run, o := Join, options(t, m, blocks, joined, 64)
		if c.split {
			run, o.From, o.To = Split, joined, blocks
		}
		older := load(t, o.To)
		ctx, stop := context.WithCancel(t.Context())
		cancel = stop
		c.spoil(&o)
		if _, err := run(ctx, o); !strings.Contains(fmt.Sprint(err), c.want) || exit.Code(err) != exit.Data {
			t.Errorf("got %v with status %d, want %q", err, exit.Code(err), c.want)
		}
		stop()
		expect(t, o.To, older)
	}
}

func TestJoinKeepsTheHeaderOfTheFileThatItReplaces(t *testing.T) {
	m := model.Plain(4, []int{6}, 2)
	m.Offset = 6
	payload, blocks, joined := m.Payload(1), t.TempDir(), t.TempDir()
	store(t, blocks, m.Blocks(payload, noPrefix, false))
	store(t, joined, tree{"g/7.lat": []byte("HEADER and an older payload, which is longer")})
	_, err := Join(t.Context(), options(t, m, blocks, joined, 0))
	must(t, err)
	if got := load(t, joined)["g/7.lat"]; string(got) != "HEADER"+string(payload) {
		t.Errorf("got %q", got)
	}
}
