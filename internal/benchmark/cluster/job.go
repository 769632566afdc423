package cluster

import (
	"context"
	"path/filepath"
	"slices"
	"time"

	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/internal/report"
	"github.com/lexfs/lexfs/mountctl"
)

// Job is daemons over one directory of the cluster.
type Job struct{ *mountctl.Job }

// Mount starts daemons over a directory within the scratch directory. Its flags override the user's.
func (c *Cluster) Mount(ctx context.Context, dir string, flags ...string) (*Job, error) {
	plan := c.Plan
	plan.Backing = filepath.Join(plan.Backing, c.scratch, dir)
	plan.Flags = slices.Concat([]string{"--log-level=warn"}, plan.Flags, flags) // their news would bury the progress
	job, err := mountctl.Start(ctx, plan)
	if err != nil {
		return nil, err
	}
	return &Job{job}, nil
}

// Usage is what all of a job's daemons have done so far.
type Usage struct {
	CPU     time.Duration
	Written int64                        // bytes that came through the mount
	Views   int64                        // that the interposer set
	Files   map[string]counters.Counters // of the latest large files, by name
}

// Usage asks every daemon. A nil job has used nothing.
func (j *Job) Usage() Usage {
	if j == nil {
		return Usage{}
	}
	return total(j.Status())
}

// Stop ends the job, and fails if any of its data was lost.
func (j *Job) Stop() (Usage, error) {
	nodes, err := j.Job.Stop()
	return total(nodes), err
}

func total(nodes []report.Node) (u Usage) {
	u.Files = map[string]counters.Counters{}
	for _, f := range report.Sum(nodes).Files {
		sum := u.Files[f.Path]
		sum.Add(f.Counters)
		u.Files[f.Path] = sum
	}
	for _, n := range nodes {
		u.CPU += n.CPU
		u.Written += n.Shuffle.Total.BytesIn
		u.Views += n.Views
	}
	return u
}
