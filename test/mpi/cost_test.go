package mpi

import (
	"fmt"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// waits are the system calls of a rank that waits for another.
var waits = map[string]bool{"clock_nanosleep": true, "sched_yield": true, "poll": true, "ppoll": true, "epoll_wait": true, "epoll_pwait": true}

func TestASmallCollectiveIsOneSystemCall(t *testing.T) {
	t.Parallel()
	jobtest.Need(t, "strace")
	const calls = 20
	job, traces := jobtest.Start(t, jobtest.Options{Nodes: 2}), t.TempDir()
	cmd := ompio.interposed().command(t, 2, job.Mounts, "sh", "-c", `exec strace -o "$0/$$" "$@"`, traces,
		ompio.compile(t, "testdata/steps.c"), strconv.Itoa(calls), "32768", "8", "plain")
	cmd.Env = append(cmd.Env, "LEXFS_MPI_DOOR=")
	allServed(t, succeed(t, jobtest.Spawn(t, cmd).Wait()))
	paths, _ := filepath.Glob(filepath.Join(traces, "*"))
	if len(paths) != 2 {
		t.Fatalf("two ranks left the traces %q", paths)
	}
	for _, path := range paths {
		loops := strings.Split(string(content(t, path)), "\ngetppid(")
		for want, loop := range map[string]string{"pwrite64": loops[len(loops)-4], "pread64": loops[len(loops)-2]} {
			made := map[string]int{}
			for _, m := range regexp.MustCompile(`\n(\w+)\(`).FindAllStringSubmatch(loop, -1) {
				if !waits[m[1]] {
					made[m[1]]++
				}
			}
			if len(made) != 1 || made[want] != calls {
				t.Errorf("%d collective calls made %v, want only one %s each", calls, made, want)
			}
		}
	}
}

// BenchmarkCollectives has four ranks on two nodes write and read 32 MiB each in every round. The rates leave out
// the launch, the open and the close.
func BenchmarkCollectives(b *testing.B) {
	const ranks, each = 4, 32 << 20
	for _, c := range []struct {
		bytes, run int
		memory     string
	}{{4 << 20, 4608, "plain"}, {32 << 10, 4608, "plain"}, {4 << 20, 8, "plain"}, {4 << 20, 4608, "gaps"}} {
		for _, s := range []stack{ompio.interposed(), released} {
			b.Run(fmt.Sprintf("%dKiB/run=%d/%s/%s", c.bytes>>10, c.run, c.memory, s), func(b *testing.B) {
				job := jobtest.Start(b, jobtest.Options{Nodes: 2, Flags: []string{"--memory", "256MiB"}})
				var writing, reading float64
				for b.Loop() {
					cmd := s.command(b, ranks, job.Mounts, s.compile(b, "testdata/steps.c"),
						strconv.Itoa(each/c.bytes), strconv.Itoa(c.bytes), strconv.Itoa(c.run), c.memory)
					// A rank keeps only the interposer, and so waits as a user's does.
					cmd.Env = append(cmd.Env, "LEXFS_MPI_DOOR=", "LEXFS_MPI_DEBUG=", "LD_PRELOAD="+s.library(b))
					var w, r float64
					_, err := fmt.Sscan(succeed(b, jobtest.Spawn(b, cmd).Wait()).Stdout, &w, &r)
					must(b, err)
					writing, reading = writing+w, reading+r
				}
				megabytes := float64(b.N) * ranks * each / 1e6
				b.ReportMetric(megabytes/writing, "write-MB/s")
				b.ReportMetric(megabytes/reading, "read-MB/s")
			})
		}
	}
}
