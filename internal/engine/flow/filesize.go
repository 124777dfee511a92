package flow

// LargeFileBytes is the size above which attachments wait in a separate queue, so that they
// do not delay smaller attachments.
const LargeFileBytes = 8 << 20
