package doctor

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/lexfs/lexfs/internal/site"
)

func TestJudgements(t *testing.T) {
	kernel := func(release string) func(*exam) { return func(e *exam) { e.judgeKernel(release) } }
	link := func(addr string, speed int) func(*exam) {
		return func(e *exam) { e.judgeLink(site.Link{Name: "x0", Addr: netip.MustParseAddr(addr), Speed: speed}) }
	}
	memory := func(budget, limit int64) func(*exam) {
		return func(e *exam) { e.judgeMemory(limit, true, budget) }
	}
	slurm := func(installed bool, lines ...string) func(*exam) {
		return func(e *exam) { e.judgeSlurm(site.ParseSlurmConfig(strings.Join(lines, "\n")), installed, true) }
	}
	const ours, theirs = "Prolog       = /usr/libexec/lexfs/slurm-prolog", "Prolog[0] = /etc/slurm/prolog"
	for name, c := range map[string]struct {
		judge  func(*exam)
		advice string // empty if all is well
	}{
		"an old kernel":              {kernel("4.18.0-553.el8_10.x86_64"), "lexfs bench"},
		"a kernel with a low minor":  {kernel("5.3.18-150300"), ""},
		"a fast link":                {link("10.0.0.1", 200_000), ""},
		"a management link":          {link("10.0.0.1", 1000), "--interface"},
		"only loopback":              {link("127.0.0.1", 0), "--interface"},
		"ample memory":               {memory(3<<30, 64<<30), ""},
		"a small cgroup":             {memory(51<<20, 1<<30), "--memory 1GiB"},
		"a budget past the limit":    {memory(8<<30, 4<<30), "Lower --memory"},
		"the prolog with Alloc":      {slurm(true, ours, "PrologFlags  = Alloc,Contain", "KillWait = 30 sec", "SLURM_VERSION = 24.05.1"), ""},
		"the prolog without Alloc":   {slurm(false, ours, "PrologFlags  = (null)"), "PrologFlags=Alloc"},
		"a prolog that may call it":  {slurm(true, theirs, "PrologFlags = Serial"), "PrologFlags=Alloc"},
		"no use for the prolog":      {slurm(false, theirs, "PrologFlags = (null)"), ""},
		"private mounts":             {slurm(true, ours, "PrologFlags = Alloc", "JobContainerType = job_container/tmpfs"), "Shared=true"},
		"private mounts since 25.11": {slurm(true, ours, "PrologFlags = Alloc", "NamespaceType = namespace/linux"), "Shared=true"},
		"root is kept out":           {func(e *exam) { e.judgeSlurm(site.ParseSlurmConfig(ours+"\nPrologFlags = Alloc"), true, false) }, "user_allow_other"},
		"an old Slurm":               {slurm(false, "SLURM_VERSION = 20.02.7"), "--launcher"},
		"a hasty kill":               {slurm(false, "KillWait = 5 sec"), "--signal"},
	} {
		var advice string
		c.judge(&exam{report: func(f Finding) {
			if advice += f.Advice; f.Level == Failure || (f.Level == OK) != (f.Advice == "") {
				t.Errorf("%s: %+v", name, f)
			}
		}})
		if !strings.Contains(advice, c.advice) || c.advice == "" && advice != "" {
			t.Errorf("%s: the advice is %q, want %q", name, advice, c.advice)
		}
	}
}

func TestComplaints(t *testing.T) {
	const entry = `{"level":"error","error":"denied","message":"cannot mount"}` + "\n"
	if got, want := complaints(entry+"\n"+entry+"lexfs run: no mount\n"), "cannot mount: denied; lexfs run: no mount"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
