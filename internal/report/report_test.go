package report

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/lexfs/lexfs/internal/checkpoint/partial"
	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/internal/exit"
)

const mib = 1 << 20

// job is a node for each share of one file, on which work went on for two seconds.
func job(path string, shares ...counters.Counters) []Node {
	var nodes []Node
	start := time.Unix(1000, 0)
	for i, c := range shares {
		file := counters.FileStats{ID: 1, Path: path, First: start, Last: start.Add(2 * time.Second), Counters: c}
		nodes = append(nodes, Node{Job: "7", Node: i, Nodes: len(shares), Uptime: 10 * time.Second,
			Shuffle: counters.Stats{Total: c, Files: []counters.FileStats{file}}})
	}
	return nodes
}

func summary(nodes []Node) string {
	var out strings.Builder
	Summary(&out, nodes)
	return out.String()
}

func TestSummaryAddsUpTheNodes(t *testing.T) {
	share := counters.Counters{WritesIn: 100, BytesIn: 100 * mib, ViewBytes: 100 * mib, WritesOut: 25, BytesOut: 100 * mib,
		Busy: time.Second, Exchange: 600 * time.Millisecond, MemoryWait: 100 * time.Millisecond, Backing: 2 * time.Second}
	want := "lexfs: a.lat: wrote 200 MiB: 200 writes of 1 MiB in, 50 writes of 4 MiB out; 104.9 MB/s over 2.000 s\n" +
		"lexfs:   time in calls: FUSE about 0.603 s, exchange 1.200 s, waiting for memory 0.200 s, backing 4.000 s\n"
	if got := summary(job("a.lat", share, share)); got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
	if got := summary(job("small", counters.Counters{WritesIn: 999, BytesIn: 999})); got != "" {
		t.Errorf("a small file gave %q", got)
	}
	if got := summary(job("a\nlexfs: \x1b[2J", share)); strings.Count(got, "\n") != 2 || strings.Contains(got, "\x1b") {
		t.Errorf("a file's name broke out of its line: %q", got)
	}
}

func TestReadingsShareALineUntilTheFileIsWritten(t *testing.T) {
	read, written := counters.Counters{Reads: 1, BytesRead: mib}, counters.Counters{WritesIn: 1, BytesIn: mib}
	nodes := job("f", read, read, written, written, read)
	for i := range nodes {
		nodes[i].Shuffle.Files[0].ID = uint64(i)
	}
	var got []int64
	for _, f := range Sum(nodes).Files {
		got = append(got, f.Reads)
	}
	if want := []int64{2, 0, 0, 1}; !slices.Equal(got, want) {
		t.Errorf("the entries have %v reads, want %v", got, want)
	}
}

func TestAdvice(t *testing.T) {
	all := []string{"--mpi", "in a rule", "--memory", "passthrough"}
	for name, c := range map[string]struct {
		shares []counters.Counters
		want   []string
	}{
		"small writes":     {[]counters.Counters{{WritesIn: 1024, BytesIn: 4 * mib, WritesOut: 1}}, all[:2]},
		"a rule is in use": {[]counters.Counters{{WritesIn: 1024, BytesIn: 4 * mib, ViewBytes: 4 * mib, WritesOut: 1}}, nil},
		"early flushes":    {[]counters.Counters{{WritesIn: 8, BytesIn: 8 * mib, WritesOut: 6, PartialFlushes: 4}}, all[2:3]},
		"a slow backing":   {[]counters.Counters{{WritesIn: 8, BytesIn: 8 * mib, WritesOut: 2, MemoryWait: time.Hour}}, nil},
		"a lone writer":    {[]counters.Counters{{WritesIn: 8, BytesIn: 8 * mib, BytesSent: 4 * mib}, {WritesOut: 1}}, all[3:]},
		"only reads":       {[]counters.Counters{{Reads: 8, BytesRead: 8 * mib}}, nil},
	} {
		got := summary(job("f", c.shares...))
		for _, remedy := range all {
			if strings.Contains(got, remedy) != slices.Contains(c.want, remedy) {
				t.Errorf("%s: want advice on %q only, got\n%s", name, c.want, got)
			}
		}
	}
}

func TestStatus(t *testing.T) {
	before := job("f", counters.Counters{WritesIn: 1, BytesIn: 90e6}, counters.Counters{}, counters.Counters{})
	now := job("f", counters.Counters{WritesIn: 2, BytesIn: 100e6}, counters.Counters{}, counters.Counters{})[:2]
	for i := range now {
		now[i].Uptime += 2 * time.Second
		now[i].Failures = []counters.Failure{{Path: "f", Node: 2, Cause: "no space"}}
	}
	var out strings.Builder
	Status(&out, now, before)
	for _, want := range []string{"2 of 3 nodes up", " 5.0 MB/s", "node 2 does not answer", "FAILED f on node 2: no space"} {
		if strings.Count(out.String(), want) != 1 {
			t.Errorf("want %q once in\n%s", want, &out)
		}
	}
}

func TestStatusListsLargeFilesFirst(t *testing.T) {
	nodes := job("large", counters.Counters{WritesIn: 1, BytesIn: 90e6})
	for id := range uint64(2 * statusFiles) {
		nodes[0].Shuffle.Files = append(nodes[0].Shuffle.Files, counters.FileStats{ID: 100 + id, Path: fmt.Sprint("log", id), First: time.Now()})
	}
	var out strings.Builder
	if Status(&out, nodes, nil); !strings.Contains(out.String(), "\n\nlarge: wrote") || !strings.Contains(out.String(), "(11 more files") {
		t.Error(&out)
	}
}

func TestEachProblemHasOnePlainLine(t *testing.T) {
	var lines, plain strings.Builder
	var seen Problems
	log := WatchLog(zerolog.New(nil), &lines, func(p Problem) {
		if seen.Add(p) {
			fmt.Fprintln(&plain, p)
		}
	})
	log.Info().Msg("joining")
	for rank := range 12 {
		log.Error().Str("file", partial.Name("j", "d/c")).Str("cause", fmt.Sprint("too long for rank ", rank)).Msg("data may be lost")
		log.Error().Str("file", fmt.Sprint("d/c.", rank)).Msgf("too long for rank %d", rank)
	}
	log.Error().Str("file", "d/c").Str("cause", "another").Msg("data may be lost")
	log.Warn().Str("file", "a\n\x1bb").Msg("odd")
	const want = "lexfs: error: d/c: data may be lost: too long for rank 0\nlexfs: warning: a\\n\\x1bb: odd\n"
	if plain.String() != want || strings.Count(lines.String(), "}\n") != 27 {
		t.Errorf("got\n%s\nfrom\n%s", &plain, &lines)
	}
}

func TestMetrics(t *testing.T) {
	node := job("secret.lat", counters.Counters{BytesIn: 4608, Backing: 1500 * time.Millisecond})[0]
	node.Job = "a\"b\n\xff"
	get := func(profiles bool, path string) (int, string) {
		w := httptest.NewRecorder()
		routes(profiles, func() Node { return node }).ServeHTTP(w, httptest.NewRequest(http.MethodGet, path, nil))
		body, _ := io.ReadAll(w.Body)
		return w.Code, string(body)
	}
	_, page := get(false, "/metrics")
	const labels = `{lexfs_job="a\"b\n?",node="0"} `
	for _, want := range []string{"# TYPE lexfs_in_bytes_total counter", "lexfs_in_bytes_total" + labels + "4608\n", "lexfs_backing_seconds_total" + labels + "1.5\n"} {
		if !strings.Contains(page, want) || strings.Contains(page, "secret") {
			t.Errorf("want %q and no file's name in\n%s", want, page)
		}
	}
	for profiles, want := range map[bool]int{false: http.StatusNotFound, true: http.StatusOK} {
		if code, _ := get(profiles, "/debug/pprof/heap"); code != want {
			t.Errorf("with profiles %t, the heap's has status %d", profiles, code)
		}
	}
	for _, addr := range []string{"metrics", "127.0.0.1:70000", "a:b:c"} {
		if _, err := ServeMetrics(addr, false, nil); exit.Code(err) != exit.Usage {
			t.Errorf("%q gave %v; want a usage error", addr, err)
		}
	}
}
