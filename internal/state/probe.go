package state

import (
	"errors"
	"os"
	"path"
	"strconv"
)

// A Probe is a file that every node looks up at joining, to show that they agree on what a file is.
type Probe struct {
	Name string // relative to the backing directory
	Ino  uint64
}

// MakeProbes creates some empty files in the attempt's directory. The caller must call remove in any case.
//
// Some clients number files as they first meet them, and two such clients could agree by chance. So one more
// file is made among the probes and removed again, which leaves a gap in this client's numbers alone.
func (a *Attempt) MakeProbes() (probes []Probe, remove func(), err error) {
	const files, gap = 4, 1
	name := func(i int) string { return draftPrefix + "probe." + strconv.Itoa(i) }
	remove = func() {
		for i := range files {
			_ = a.dir.Unlink(name(i)) // Clean removes any that stay
		}
	}
	for i := range files {
		f, err := a.dir.Open(name(i), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return nil, remove, err
		}
		st, err := f.Stat()
		if err = errors.Join(err, f.Close()); err != nil {
			return nil, remove, err
		}
		if i != gap {
			probes = append(probes, Probe{path.Join(jobPrefix+a.job, a.Name, name(i)), st.Ino})
		}
	}
	return probes, remove, a.dir.Unlink(name(gap))
}
