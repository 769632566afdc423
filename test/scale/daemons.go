package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"sort"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
	"gonum.org/v1/gonum/stat"

	"github.com/lexfs/lexfs/internal/benchmark/cluster"
	"github.com/lexfs/lexfs/internal/benchmark/page"
	"github.com/lexfs/lexfs/internal/benchmark/ranks"
	"github.com/lexfs/lexfs/internal/benchmark/stats"
)

const mebibyte = 1 << 20

// daemons has one rank on each node write its block of one file, in jobs of each size.
func (o options) daemons(ctx context.Context) (page.Page, error) {
	busy := page.Section{Title: "Writing one file: for each daemon, mean/greatest",
		Table: [][]string{{"daemons", "join s", "leave s", "MB/s", "CPU s", "messages", "connections", "peak RSS MiB"}}}
	idle := page.Section{Title: fmt.Sprintf("Idle for %v, from %v after the write: for each daemon, mean/greatest", o.idle, o.pause),
		Table: [][]string{{"daemons", "% of a core", "messages/s", "connections", "buffers MiB", "RSS MiB"}}}
	for _, nodes := range o.sizes(4, 16, 64, 128) {
		log.Info().Msg(page.Count(nodes, "daemon"))
		w, err := o.write(ctx, nodes, o.shape(nodes, 8, 8, 16, 16), ranks.Blocks, func(job *cluster.Job) error {
			row, err := o.watch(ctx, job)
			idle.Table = append(idle.Table, append([]string{fmt.Sprint(nodes)}, row...))
			return err
		})
		if err != nil {
			return page.Page{Sections: []page.Section{busy, idle}, Verdict: fmt.Sprintf("The job of %d failed.", nodes)}, err
		}
		busy.Table = append(busy.Table, []string{fmt.Sprint(nodes), stats.Round(w.join.Seconds()), stats.Round(w.leave.Seconds()), stats.Round(w.rate()),
			spread(w.cpu(), 1e9), spread(w.messages(), 1), spread(each(w.after, connections), 1), spread(each(w.after, peakRSS), mebibyte)})
	}
	return page.Page{
		Notes:    []string{"Idle messages and connections include the heartbeat between each daemon and this program."},
		Sections: []page.Section{busy, idle},
	}, nil
}

// watch gives the idle table's row. Processor time comes from the kernel, so that asking costs the daemons none.
func (o options) watch(ctx context.Context, job *cluster.Job) ([]string, error) {
	if err := sleep(ctx, o.pause); err != nil {
		return nil, err
	}
	began, first := time.Now(), job.Status()
	from, _, err := sampleDaemons()
	if err != nil {
		return nil, err
	}
	if err := sleep(ctx, o.idle); err != nil {
		return nil, err
	}
	to, rss, err := sampleDaemons()
	if err != nil || len(to) != len(job.Mounts) || len(from) != len(to) {
		return nil, cmp.Or(err, fmt.Errorf("%d of %d daemons are running", len(to), len(job.Mounts)))
	}
	elapsed, last, asking := time.Since(began), job.Status(), job.Status()
	messages := write{before: first, after: last, asking: asking}.messages()
	return []string{spread(minus(to, from), float64(o.idle)/100), spread(messages, elapsed.Seconds()),
		spread(each(last, connections), 1), spread(each(last, buffers), mebibyte), spread(rss, mebibyte)}, nil
}

// sampleDaemons gives the nanoseconds run and the resident bytes of each daemon that this process started.
func sampleDaemons() (run, rss []float64, err error) {
	all, err := procfs.AllProcs()
	sort.Sort(all)
	for _, p := range all {
		status, gone := p.Stat()
		if gone != nil || status.PPID != os.Getpid() {
			continue
		}
		if args, _ := p.CmdLine(); len(args) < 2 || args[1] != "mount" {
			continue
		}
		var clock unix.Timespec
		if err := unix.ClockGettime(int32(^p.PID<<3|2), &clock); err != nil { // as clock_getcpuclockid(3)
			return nil, nil, err
		}
		run, rss = append(run, float64(clock.Nano())), append(rss, float64(status.ResidentMemory()))
	}
	return run, rss, err
}

func spread(figures []float64, unit float64) string {
	return stats.Round(stat.Mean(figures, nil)/unit) + "/" + stats.Round(slices.Max(figures)/unit)
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(d):
		return nil
	}
}
