// Package filesize holds the size on which the pipeline and package attach agree.
package filesize

// Large is the size above which attachments wait apart, so that they hold up no others.
const Large = 8 << 20
