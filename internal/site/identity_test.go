package site

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// envOf makes an environment from "A=1 B=2". The last value of a name wins.
func envOf(pairs string) func(string) string {
	env := map[string]string{}
	for pair := range strings.FieldsSeq(pairs) {
		name, value, _ := strings.Cut(pair, "=")
		env[name] = value
	}
	return func(name string) string { return env[name] }
}

// pbsJob is a PBS job of three nodes.
func pbsJob(t *testing.T) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "nodes")
	if err := os.WriteFile(path, []byte("a\r\na\nb\nc\n\nb\n"), 0o644); err != nil {
		t.Fatal(err)
	}
	return "PBS_JOBID=17[3].pbs PBS_NODENUM=0 PBS_NODEFILE=" + path + " "
}

const slurmBatch = "SLURM_JOB_ID=42 SLURM_JOB_NUM_NODES=8 SLURM_NODEID=0 SLURM_PROCID=0 SLURM_NTASKS=64 "

func TestIdentify(t *testing.T) {
	const step = slurmBatch + "SLURM_STEP_NUM_NODES=4 SLURM_NODEID=3 "
	for name, c := range map[string]struct {
		env  string
		want Identity
	}{
		"a step on some of the nodes": {step, Identity{"42", 3, 4, "Slurm"}},
		"a task wrapper under pmi2":   {step + "SLURM_PROCID=24 PMI_RANK=24 PMI_SIZE=64", Identity{"42", 3, 4, "Slurm"}},
		"Hydra inside Slurm":          {step + "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=0", Identity{"42", 1, 2, "Hydra"}},
		"Hydra alone":                 {"PMI_RANK=1 PMI_SIZE=2", Identity{"hydra", 1, 2, "Hydra"}},
		"Open MPI inside Slurm": {
			slurmBatch + "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_NODE_RANK=0", Identity{"42", 5, 8, "Open MPI"},
		},
		"Open MPI alone":           {"OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=../x@1", Identity{"..-x-1", 0, 2, "Open MPI"}},
		"PALS under PBS":           {pbsJob(t) + "PALS_NODEID=2 PALS_RANKID=16 PMI_RANK=16", Identity{"17-3-.pbs", 2, 3, "PALS"}},
		"PALS under Slurm":         {step + "PALS_NODEID=3 PALS_APID=9", Identity{"42", 3, 4, "PALS"}},
		"PALS with no node file":   {"PBS_JOBID=7 PBS_NODEFILE=/absent PALS_NODEID=2", Identity{"7", 2, 0, "PALS"}},
		"pbsdsh":                   {pbsJob(t) + "PBS_NODENUM=1", Identity{"17-3-.pbs", 1, 3, "PBS"}},
		"Flux inside Slurm":        {step + "FLUX_JOB_ID=ƒ2Ld8 FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2 PMI_RANK=1", Identity{"f2Ld8", 1, 2, "Flux"}},
		"an index that is garbled": {step + "SLURM_NODEID=three", Identity{"42", -1, 4, "Slurm"}},
	} {
		if got, ok := Identify(envOf(c.env)); !ok || got != c.want {
			t.Errorf("%s: got %+v, %t; want %+v", name, got, ok, c.want)
		}
	}
	for _, env := range []string{"", "SLURM_JOB_ID=42 SLURM_JOB_NUM_NODES=8"} {
		if got, ok := Identify(envOf(env)); ok {
			t.Errorf("%q is no task's environment, but gave %+v", env, got)
		}
	}
}
