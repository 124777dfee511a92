// Package jobs runs many pipelines in one process: built in code, read from a config
// file, or made through an HTTP API that a service can mount.
//
// Each job has its own checkpoint, dead letters, logs and metrics, and fails by itself.
// A job that a transient failure has halted is started again, with backoff.
//
// # How it works
//
// The state database holds the desired state: the job documents, which jobs are stopped,
// and a generation that rises with each change. It is the only channel between processes.
//
//   - A control request (control.go) or an edit (editor.go) changes that state in one
//     transaction, and then waits until the job's owner reports the new generation.
//   - The registry (registry.go) merges the state with the jobs from code and config.
//   - The reconciler (reconciler.go) compares the result with what its process runs, and has
//     the supervisor (supervisor.go) start and stop runs to match.
//   - The cluster (cluster.go) polls the state, and publishes this process's report there.
//   - Long work on one job is a stored operation (operations.go), which the executor
//     (executor.go) of the process that holds the job carries out.
//   - A job of many origins can be split into parts (parts.go). Each part is placed, run and
//     reported like a job, and its status is added to the others' wherever a job is shown.
//   - A guest (attend.go) is a process that runs no job, such as a command line. It reads the
//     reports, and carries out its own operations on the jobs that no process has.
//
// A job is active in a process while it has a run there, which includes draining and waiting to
// retry. It is held there from its start until the process gives it up, even if its run has halted.
//
// The files named api*.go translate HTTP to and from all of that.
package jobs
